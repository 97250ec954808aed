# @package _global_
defaults:
  - /shared/pretraining
  - override /data: fineweb
  - override /tokenizer: llama2

size: 340m
model: {hidden_size: 1024, num_hidden_layers: 24}
trainer: {max_steps: 28611}  # 15B tokens
