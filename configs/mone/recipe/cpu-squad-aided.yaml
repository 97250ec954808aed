# @package _global_
# The paper's kind of memory on SQuAD's paragraphs, with the aids of docs/mone.md#calibration.
defaults:
  - override /data: squad
  - override /backbone: smollm2-135m
  - _self_

activation_checkpointing: false
adapter_lr_share: 1.0
same_final_lr: false
separate_questions: true

memory:
  layers: [18]  # of the layers probed, this one's input locates an answer best
  adapted_layers: [17, 18]
  overlap: 1  # the first token is an attention sink, so one token goes before the text
  heads: 2
  rank: 192
  alpha: 192.0
  token_values: true  # a late layer's input no longer identifies a rare token
  earlier_entries: false
  rope: false
  read_while_writing: false
  momentum: false
  renormalize: false
  renormalize_output: false

init: {name: calibrated, samples: 192, rate: 0.3, gate: 1.0}
loss: {addressing: 1.0}

calibration:
  early_exit: true
  silence_filler: false  # any word may be asked for

data:
  context: 512
  batch_size: 12
  micro_batch_size: 4
  validation_samples: 48

optimizer: {lr: 0.01, eps: 1.0e-12, weight_decay: 0.0, warmup: 0.02, final_lr_share: 0.02}
trainer: {max_steps: 900, val_check_interval: 100}
checkpoint: {every: 50}
