# `mone train`. These values and the keys' defaults are the paper's recipe.
defaults:
  - _self_
  - data: niah_fwe
  - method: mone
  - trainer: single
  - logger: local
  - backbone: qwen2.5-0.5b
  - memory: paper
  - recipe: null

out: runs/${method.name}-segment${memory.segment}-seed${seed}
activation_checkpointing: true

data:
  context: 4096  # the longest training example, in tokens
  batch_size: 16
  micro_batch_size: 4
  validation_samples: 96

optimizer:
  lr: 1.0e-3
  warmup: 0.01524  # 200 steps
  final_lr_share: 0.01

trainer:
  max_steps: 13125  # 30,000 examples for each of 7 lengths
