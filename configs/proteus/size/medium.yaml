# @package _global_
# For studies on one GPU: 34M parameters on 164M tokens, with heads of 64 and no gated tokenizer.
defaults:
  - override /data: fineweb
  - override /tokenizer: bpe

size: medium
tokenizer: {vocab_size: 16384}
model:
  hidden_size: 512
  num_hidden_layers: 8
  num_heads: 8
  head_dim: null  # every model divides the width among these heads
  value_expansion: 1
  tie_word_embeddings: true
data: {context: 2048, batch_size: 32, micro_batch_size: 32, validation_samples: 256}
optimizer: {lr: 2.0e-3, warmup: 0.05}
trainer: {max_steps: 2500}
