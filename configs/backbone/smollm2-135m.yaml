# @package _global_
# A real pretrained model on needles in English, sized for a CPU.
backbone:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

activation_checkpointing: false
adapter_lr_share: 0.3

memory:
  segment: 128
  heads: 9
  layers: [18, 21, 23]  # a value from an earlier layer is slow to reach the output
  rank: 64
  alpha: 64.0
  read_while_writing: false
  adapt_while_writing: false
  momentum: false
  renormalize_output: false
  standardize: true
  token_gate: false
  rope: false
  own_adapters: false
  adapted_layers: null
  sparsity: 0.1  # at 0.02, filler overwrites a needle at four times the training length
  sparsity_after: 0.4
  # A needle's digits come 3 and 4 tokens after its key. Without this, the key is ignored.
  key_lags: [0, 0, 0, 3, 3, 3, 4, 4, 4]

data:
  tasks: [niah_single_2, niah_multikey_1, niah_multikey_1, niah_multikey_1]
  context: 137  # one segment, plus the question and the answer's token budget
  min_context: 137
  easy_samples: 800
  easy_context: 28
  batch_size: 8
  micro_batch_size: 8
  validation_samples: 32
  questions: 4
  chat: false
  wording: short
  haystack: manual
  any_offset: true
  keys: 1800
  values: [10, 99]
  room: 4

optimizer: {lr: 5.0e-3, weight_decay: 0.0, warmup: 0.02, final_lr_share: 0.15}
trainer: {max_steps: 400, val_check_interval: 100}
checkpoint: {every: 100}
