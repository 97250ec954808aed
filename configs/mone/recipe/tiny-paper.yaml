# @package _global_
# The default recipe on four needles, with a tiny backbone that is pretrained from random weights.
# The initialization, the loss and the optimizer's rates are the default's.
defaults:
  - tiny
  - _self_

backbone: {circuit: false, pairs: true, steps: 1500, lr: 3.0e-3}

adapter_lr_share: 0.05
init: {name: backbone, momentum: 0.5}

data:
  tasks: [niah_multikey_1]
  keys: 1800  # with fewer, the addresses fit the training keys and miss unseen ones
  min_context: 20
  easy_samples: 6000
  easy_context: 20

optimizer: {lr: 1.0e-3}
trainer: {max_steps: 1200, val_check_interval: 300}
