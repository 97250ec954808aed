# @package _global_
# Slots on SQuAD with a frozen SmolLM2-135M-Instruct, sized for a CPU.
defaults:
  - override /data: squad
  - override /backbone: smollm2-135m
  - override /memory: slots
  - _self_

activation_checkpointing: false

data:
  contexts: [1, 3, 12]  # paragraphs in an example, which distract from one another
  questions: 96
  absent_share: 0.15
  chat: false  # the template would be most of a question's tokens
  context: 4096
  batch_size: 2
  micro_batch_size: 1
  validation_samples: 12

optimizer: {lr: 2.0e-3, betas: [0.9, 0.98], warmup: 0.02}
trainer: {max_steps: 1750, val_check_interval: 350}  # one pass over SQuAD
checkpoint: {every: 100}
