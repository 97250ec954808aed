# @package _global_
# The paper's recipe: 64 x 8,192 = 0.5M tokens per step.
data: {context: 8192, batch_size: 64, micro_batch_size: auto, validation_samples: 256}
optimizer: {lr: 4.0e-4}
trainer: {precision: bf16-mixed}
