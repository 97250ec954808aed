# @package _global_
# `mone train` with the paper's update rule in every layer, on a tiny backbone that starts from random weights.
defaults:
  - override /backbone: tiny
  - _self_

backbone: {circuit: false, pairs: true, steps: 1200}

adapter_lr_share: 1.0

memory:
  layers: null
  rank: 128
  alpha: 128.0
  read_while_writing: true
  adapt_while_writing: true
  momentum: true
  renormalize_output: true
  token_gate: true
  rope: true
  own_adapters: true
  sparsity: 0.0
  # Our aids: docs/mone.md#the-papers-switches-from-random-weights explains them.
  init: calibrated
  addressing: 1.0
  token_values: true
  adapted_layers: [1]

data:
  tasks: [niah_multikey_1]
  keys: 1800  # with fewer, the addresses fit the training keys and miss unseen ones

optimizer: {lr: 0.01, eps: 1.0e-12}
trainer: {max_steps: 400, val_check_interval: 100}
