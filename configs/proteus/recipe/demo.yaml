# @package _global_
# A first run, for a laptop.
defaults:
  - override /model: comba

trainer: {max_steps: 400}
data: {validation_samples: 128}
