# @package _global_
# `mone train` with the aids of docs/mone.md#calibration, which the paper does not have.
activation_checkpointing: false
adapter_lr_share: 1.0
same_final_lr: false

memory:
  segment: 512
  overlap: 32  # so that a needle across two segments keeps its key
  heads: 4
  layers: [2]  # a context then passes through only two layers
  adapted_layers: [1, 2]
  rank: 128
  alpha: 128.0
  init: calibrated
  start_rate: 0.3
  start_gate: 1.0
  lookback: true
  addressing: 1.0
  earlier_entries: false
  early_exit: true
  token_gate: true
  own_adapters: true
  rope: false  # a question's positions have nothing to do with its answer's
  read_while_writing: false
  adapt_while_writing: true
  # These weigh segments by their age, so that a long context would wash out a needle.
  momentum: false
  renormalize: false
  renormalize_output: false
  standardize: false
  sparsity: 0.0
  key_lags: null

data:
  tasks: [niah_multikey_1]
  context: 704  # one segment, plus the question and RULER's token budget for the answer
  min_context: 352
  length_step: 32
  easy_samples: 0
  questions: 4
  batch_size: 4
  micro_batch_size: 1  # so that no padding is computed
  validation_samples: 8
  chat: true
  wording: ruler
  haystack: essays
  decoys: 0.03
  any_offset: false
  keys: null
  values: [1000000, 9999999]
  room: null

optimizer: {lr: 0.02, eps: 1.0e-12, weight_decay: 0.0, warmup: 0.02, final_lr_share: 0.02}
trainer: {max_steps: 1000, val_check_interval: 200}
checkpoint: {every: 50}
