# @package _global_
# `make demo`: about a minute per run on two cores.
defaults:
  - override /model: comba

trainer: {max_steps: 400}
data: {validation_samples: 128}
