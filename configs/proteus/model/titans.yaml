# @package _global_
defaults:
  - /shared/recurrent

model:
  name: titans
  mixer: titans
  chunk: 16  # the memory's mini-batch size, in tokens
  hidden_ratio: 4  # hidden units of the memory per coordinate of a key
