# @package _global_
model:
  name: titans
  mixer: titans
  head_dim: 64
