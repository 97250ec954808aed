# @package _global_
defaults:
  - /shared/recurrent

model:
  name: titans
  mixer: titans
  chunk: 16  # tokens between the points at which the memory takes its gradients
  hidden_ratio: 4  # hidden units of the memory per coordinate of a key
