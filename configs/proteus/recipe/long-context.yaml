# @package _global_
# The paper's context and head width in a model that trains on a laptop.
model: {hidden_size: 64, num_hidden_layers: 2, num_heads: 1, head_dim: null}
data: {context: 8192, batch_size: 1, micro_batch_size: 1, validation_samples: 16}
trainer: {max_steps: 200, log_every_n_steps: 1}
