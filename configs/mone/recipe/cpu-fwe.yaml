# @package _global_
# `mone train` on RULER's frequent words with a frozen SmolLM2-135M-Instruct, sized for a CPU.
defaults:
  - cpu-ruler-aided
  - _self_

memory:
  silence_filler: false  # any word may turn out to be frequent
  token_values: true
  copy_suppression: true  # or the answer repeats the most frequent word
  calibration_samples: 512

data:
  tasks: [fwe]
  haystack: noise
  decoys: 0.0
  context: 384
  min_context: 320
  batch_size: 8
  micro_batch_size: 8

trainer: {max_steps: 1800}
