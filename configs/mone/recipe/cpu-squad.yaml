# @package _global_
# `mone train` on SQuAD with a frozen SmolLM2-135M-Instruct, sized for a CPU.
defaults:
  - /shared/questions
  - _self_
  - override /data: squad
  - override /backbone: smollm2-135m

memory:
  layers: [18]  # of the layers probed, this one's input locates an answer best
  adapted_layers: [17, 18]

data:
  context: 512
  batch_size: 12
  micro_batch_size: 4

trainer: {max_steps: 900, val_check_interval: 100}
