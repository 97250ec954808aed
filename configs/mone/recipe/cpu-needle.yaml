# @package _global_
# The default recipe cut down to a CPU: one needle, and a memory in one layer of SmolLM2-135M.
# The initialization, the loss and the optimizer's rates are the default's.
defaults:
  - override /backbone: smollm2-135m
  - _self_

activation_checkpointing: false

memory:
  layers: [23]  # whose heads copy digits

data:
  tasks: [niah_single_2]
  context: 1024
  min_context: 320
  length_step: 64
  easy_samples: 2400  # the write rates learn to skip filler sooner where there is little of it
  easy_context: 272
  batch_size: 8
  micro_batch_size: 4
  validation_samples: 24

trainer: {max_steps: 640, val_check_interval: 80}
checkpoint: {every: 40}
