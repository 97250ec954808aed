# @package _global_
# Continued pretraining, at a rate that does not erase what the model knows. It is the default with
# hf=, and for a checkpoint of flash-linear-attention. These values are a start, and are not tuned.
size: null
out: runs/${model.name}-blocks${schedule.blocks}-seed${seed}
data: {context: 2048, batch_size: 16, micro_batch_size: auto, validation_samples: 64}
optimizer: {lr: 3.0e-5, warmup: 0.05, final_lr_share: 0.1}
trainer: {max_steps: 1000}
