# @package _global_
defaults:
  - /shared/pretraining
  - override /data: fineweb
  - override /tokenizer: llama2

size: 1.3b
activation_checkpointing: auto
model: {hidden_size: 2048, num_hidden_layers: 24}
trainer: {max_steps: 190735}  # 100B tokens, as in the paper
