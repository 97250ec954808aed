# @package _global_
# A small Qwen2 that is pretrained locally, so that the whole method runs with no download.
backbone:
  name: tiny
  hidden_size: 128
  num_hidden_layers: 2
  num_heads: 2
  steps: 1200
  batch_size: 12
  lr: 2.0e-3
  seed: ${seed}

activation_checkpointing: false

# The paper's layer, at this backbone's width and on contexts this short.
memory:
  segment: 32
  heads: 2
  rank: 64
  alpha: 64.0
  init: answers  # which writes no filler, so that a short training carries over to long contexts
  start_momentum: 0.1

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
  room: 4
  fwe_vocabulary: 8
  fwe_pool: 32

optimizer: {lr: 3.0e-3, warmup: 0.03}
trainer: {max_steps: 600, val_check_interval: 200}
