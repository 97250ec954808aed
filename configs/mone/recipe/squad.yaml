# @package _global_
# `mone train` on SQuAD with a frozen Qwen2.5-0.5B-Instruct, sized for one GPU. It has not been run.
defaults:
  - /shared/questions
  - _self_
  - override /data: squad

loss: {distillation: 1.0}

memory:
  layers: [12, 14]  # as deep among its 24 layers as cpu-squad's is among 30
  adapted_layers: [10, 11, 12, 13, 14]

data:
  tasks: [qa_paragraph, qa_paragraph, qa_document]
  context: 2048
  min_context: 512
  batch_size: 24
  micro_batch_size: 8

optimizer: {lr: 0.005}
trainer: {max_steps: 4000, val_check_interval: 250}
