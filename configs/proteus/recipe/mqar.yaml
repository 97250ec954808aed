# @package _global_
# Multi-query associative recall, for a laptop. The pairs fill the context. With 512 keys, they also
# fill one that is four times as long.
defaults:
  - /shared/recall
  - override /data: mqar

tokenizer: {vocab_size: 640}
data: {context: 256, batch_size: 16, micro_batch_size: 16, validation_samples: 256,
       keys: 512, loads: [8, 32, 112], questions: 16}
trainer: {max_steps: 800, val_check_interval: 400}
