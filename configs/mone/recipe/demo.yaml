# @package _global_
# A first run, for a laptop: needles on the tiny backbone, in about a minute.
defaults:
  - tiny
  - _self_

backbone: {steps: 300}
data:
  tasks: [niah_single_2, niah_multikey_1]
trainer: {max_steps: 300}
