# @package _global_
defaults:
  - /shared/pretraining
  - override /data: fineweb
  - override /tokenizer: llama2

size: 125m
model: {hidden_size: 768, num_hidden_layers: 12}
trainer: {max_steps: 9537}  # 5B tokens
