# @package _global_
# For tests: a step takes a fraction of a second.
size: micro
model:
  hidden_size: 32
  num_hidden_layers: 2
  num_heads: 2
  head_dim: null  # every model divides the width among these heads
  value_expansion: 1
data: {context: 64, batch_size: 4, micro_batch_size: 4, validation_samples: 8}
optimizer: {lr: 1.0e-2, warmup: 0.1}
trainer: {max_steps: 20, log_every_n_steps: 5}
