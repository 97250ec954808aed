# @package _global_
# A first run: about a minute on two cores.
defaults:
  - override /model: comba

trainer: {max_steps: 400}
data: {validation_samples: 128}
