# @package _global_
# The paper's layer on RULER's needles and frequent words, in one layer of SmolLM2-135M, for a CPU.
defaults:
  - override /backbone: smollm2-135m
  - _self_

activation_checkpointing: false
separate_questions: true

memory:
  layers: [23]  # whose heads copy tokens, and whose input tells the needles' keys apart

init:
  name: answers
  samples: 2000
  momentum: 0.1  # so that a needle in the last segment weighs as much as an earlier one

data:
  tasks: [niah_multikey_1, fwe]
  context: 512
  min_context: 352
  length_step: 32
  questions: 4
  decoys: 0.03  # real prose has too few numbers to teach that they are not all needles
  batch_size: 6
  micro_batch_size: 1  # so that no padding is computed
  validation_samples: 24

trainer: {max_steps: 600, val_check_interval: 100}
checkpoint: {every: 50}
