# @package _global_
model:
  name: transformer
  mixer: attention
  head_dim: 64

schedule:
  blocks: 1  # it has no memory, and refuses any other schedule
