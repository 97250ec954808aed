# @package _global_
# What the recipes for slots share.
activation_checkpointing: false

data:
  contexts: [1, 3, 12]  # paragraphs in an example, which distract from one another
  questions: 96
  absent_share: 0.15
  chat: false  # the template would be most of a question's tokens
  context: 4096
  micro_batch_size: 1
  validation_samples: 12

optimizer: {lr: 2.0e-3, betas: [0.9, 0.98], warmup: 0.02}
checkpoint: {every: 100}
