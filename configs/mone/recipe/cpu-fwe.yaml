# @package _global_
# `mone train` on RULER's frequent words with a frozen SmolLM2-135M-Instruct, sized for a CPU.
defaults:
  - cpu-ruler-aided
  - _self_

memory: {token_values: true}
init: {samples: 512}

calibration:
  silence_filler: false  # any word may turn out to be frequent
  copy_suppression: true  # or the answer repeats the most frequent word

data:
  tasks: [fwe]
  haystack: noise
  decoys: 0.0
  context: 384
  min_context: 320
  batch_size: 8
  micro_batch_size: 8

trainer: {max_steps: 1800}
