# @package _global_
# Slots on SQuAD with a frozen Qwen2.5-0.5B-Instruct, sized for one GPU. It has not been run.
defaults:
  - /shared/questions
  - _self_
  - override /data: squad
  - override /memory: slots

memory: {width: 256}
data: {batch_size: 8}
trainer: {max_steps: 1750, val_check_interval: 350}  # four passes over SQuAD
