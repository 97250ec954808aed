# @package _global_
# The paper's layer on RULER's needles and frequent words, in two layers of SmolLM2-135M, for a CPU.
defaults:
  - override /backbone: smollm2-135m
  - _self_

activation_checkpointing: false
separate_questions: true
adapter_lr_share: 1.0  # the entries' adapters are all that trains

memory:
  layers: [3, 4]  # whose inputs still show a needle's key. A context passes through four layers.
  rank: 192  # the width of the backbone's values
  alpha: 192

init:
  name: fitted
  samples: 8000
  momentum: 0.1  # so that a needle in the last segment weighs as much as an earlier one

data:
  tasks: [niah_multikey_1, fwe]
  context: 704  # one segment, plus the question and RULER's token budget for the answer
  min_context: 352
  length_step: 32
  questions: 4
  decoys: 0.03  # real prose has too few numbers to teach that they are not all needles
  batch_size: 4
  micro_batch_size: 1  # so that no padding is computed
  validation_samples: 24

optimizer: {lr: 2.0e-4, warmup: 0.1}
trainer: {max_steps: 100, val_check_interval: 50}
checkpoint: {every: 50}
