# @package _global_
defaults:
  - /shared/pretraining
  - override /data: fineweb
  - override /tokenizer: llama2

size: 760m
activation_checkpointing: auto
model: {hidden_size: 1536, num_hidden_layers: 24}
trainer: {max_steps: 95368}  # 50B tokens, as in the paper
