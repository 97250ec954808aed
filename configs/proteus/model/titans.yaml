# @package _global_
defaults:
  - /shared/recurrent

model:
  name: titans
  mixer: stable_titans  # titans: with a norm on its output, for contexts of up to 1,024 tokens
  chunk: 16  # the memory's mini-batch size, in tokens
  hidden_ratio: 4  # hidden units of the memory per coordinate of a key
