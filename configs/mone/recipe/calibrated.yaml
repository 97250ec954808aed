# @package _global_
# `mone train` with the aids of docs/mone.md#calibration, which the paper does not have.
activation_checkpointing: false
adapter_lr_share: 1.0
same_final_lr: false

memory:
  overlap: 32  # so that a needle across two segments keeps its key
  layers: [2]  # a context then passes through only two layers
  adapted_layers: [1, 2]
  earlier_entries: false
  rope: false  # a question's positions have nothing to do with its answer's
  read_while_writing: false
  # These weigh segments by their age, so that a long context would wash out a needle.
  momentum: false
  renormalize: false
  renormalize_output: false

init: {name: calibrated, rate: 0.3, gate: 1.0}
calibration: {lookback: true, early_exit: true}
loss: {addressing: 1.0}

data:
  tasks: [niah_multikey_1]
  context: 704  # one segment, plus the question and RULER's token budget for the answer
  min_context: 352
  length_step: 32
  questions: 4
  batch_size: 4
  micro_batch_size: 1  # so that no padding is computed
  validation_samples: 8
  decoys: 0.03

optimizer: {lr: 0.02, eps: 1.0e-12, weight_decay: 0.0, warmup: 0.02, final_lr_share: 0.02}
trainer: {max_steps: 1000, val_check_interval: 200}
checkpoint: {every: 50}
