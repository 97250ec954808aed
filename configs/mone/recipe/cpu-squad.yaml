# @package _global_
# Slots on SQuAD with a frozen SmolLM2-135M-Instruct, sized for a CPU.
defaults:
  - /shared/questions
  - _self_
  - override /data: squad
  - override /backbone: smollm2-135m
  - override /memory: slots

data: {batch_size: 2}
trainer: {max_steps: 1750, val_check_interval: 350}  # one pass over SQuAD
