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
adapter_lr_share: 0.5

memory:
  segment: 32
  heads: 2
  layers: 1
  rank: 64
  alpha: 64.0
  read_while_writing: false
  adapt_while_writing: false
  # Both weigh segments by their age, which costs accuracy far past the trained length.
  momentum: false
  renormalize_output: false
  sparsity: 0.05
  token_gate: false
  rope: false
  own_adapters: false
  adapted_layers: null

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

optimizer: {lr: 1.0e-2, weight_decay: 0.0, warmup: 0.03}
trainer: {max_steps: 3200, val_check_interval: 800}
