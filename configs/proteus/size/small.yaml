# @package _global_
# For a laptop, and nearer to the paper than `tiny`: subwords, heads of 64 and 1,024 tokens.
defaults:
  - override /tokenizer: bpe

size: small
model:
  hidden_size: 128
  num_hidden_layers: 2
  num_heads: 2
  head_dim: null  # every model divides the width among these heads
  value_expansion: 1
  tie_word_embeddings: true
data: {context: 1024, batch_size: 2, micro_batch_size: 2, validation_samples: 64}
optimizer: {lr: 5.0e-3, warmup: 0.05, final_lr_share: 0.0}
trainer: {max_steps: 1200}
checkpoint: {every: 200}
