# @package _global_
# Recall needs many short sequences, and only a small model.
model:
  hidden_size: 64
  num_hidden_layers: 2
  num_heads: 2
  head_dim: null
  tie_word_embeddings: true
  start_as_lookup: true  # with the usual initialization, Comba needs far more steps
data: {context: 64, batch_size: 32, micro_batch_size: 32, validation_samples: 512}
optimizer: {lr: 1.0e-2}
trainer: {max_steps: 400, val_check_interval: 200}
