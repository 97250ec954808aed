# @package _global_
# The paper's layer on a small Qwen2 that is pretrained locally, so that nothing is downloaded.
defaults:
  - override /backbone: tiny
  - _self_

backbone:
  seed: ${seed}

activation_checkpointing: false
adapter_lr_share: 0.1

memory:
  segment: 32
  heads: 2
  rank: 64
  alpha: 64.0

init:
  name: answers  # which writes no filler, so that a short training carries over to long contexts
  momentum: 0.1

data:
  tasks: [niah_single_2, niah_multikey_1, fwe, fwe, fwe, fwe]  # FWE is the slowest to learn
  context: 136  # four segments, plus the question and the answer's token budget
  min_context: 64
  length_step: 1
  batch_size: 12
  micro_batch_size: 12
  questions: 4
  wording: bare
  haystack: words
  keys: 512
  values: [1000, 1999]
  max_new_tokens: 4
  fwe_vocabulary: 8
  fwe_pool: 32

optimizer: {lr: 3.0e-3, warmup: 0.03}
trainer: {max_steps: 600, val_check_interval: 200}
