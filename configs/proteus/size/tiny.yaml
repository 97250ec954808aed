# @package _global_
# For a laptop: minutes on two cores.
size: tiny
model:
  hidden_size: 128
  num_hidden_layers: 3
  num_heads: 4
  head_dim: null  # every model divides the width among these heads
  value_expansion: 1
data: {context: 256, batch_size: 6, micro_batch_size: 6, validation_samples: 256}
optimizer: {lr: 5.0e-3, warmup: 0.05, final_lr_share: 0.0}
trainer: {max_steps: 1200}
checkpoint: {every: 200}
