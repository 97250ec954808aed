# @package _global_
# A real pretrained model on needles in English, sized for a CPU.
backbone:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

activation_checkpointing: false
adapter_lr_share: 0.5

memory:
  segment: 32
  heads: 9
  layers: [15, 18, 20, 23]
  rank: 32
  alpha: 32.0
  read_while_writing: false
  adapt_while_writing: false
  sparsity: 0.02

data:
  tasks: [niah_multikey_1, niah_multikey_1, niah_multikey_1, niah_single_2]
  context: 80
  min_context: 56
  length_step: 1
  batch_size: 8
  micro_batch_size: 8
  validation_samples: 32
  questions: 4
  chat: false
  wording: short
  haystack: noise
  any_offset: true
  keys: 512
  values: [10, 99]
  room: 4

optimizer: {lr: 3.0e-3, weight_decay: 0.0, warmup: 0.02}
trainer: {max_steps: 1200, val_check_interval: 200}
checkpoint: {every: 100}
