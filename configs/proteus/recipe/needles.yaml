# @package _global_
# Needles among random words, short enough for a laptop, with no download.
defaults:
  - override /data: niah_fwe

model: {hidden_size: 64, num_hidden_layers: 2, num_heads: 2, head_dim: null, tie_word_embeddings: true}
data:
  tasks: [niah_single_2]
  context: 128
  min_context: 64
  length_step: 1
  batch_size: 16
  micro_batch_size: 16
  wording: bare
  haystack: words
  keys: 512
  values: [10, 99]
  max_new_tokens: 4
trainer: {max_steps: 600, val_check_interval: 200}
