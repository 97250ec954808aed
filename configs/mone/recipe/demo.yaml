# @package _global_
# A first run, for a laptop: needles on the tiny backbone, in about a minute.
defaults:
  - tiny
  - _self_

backbone: {steps: 300, hidden_size: 192, num_heads: 3}
memory:
  heads: 3  # of which two store, as one alone confuses four needles
  layers: 1
init: {samples: 512}
data:
  tasks: [niah_single_2, niah_multikey_1]
trainer: {max_steps: 300}
