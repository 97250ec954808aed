# @package _global_
model:
  name: swla
  mixer: swla
  head_dim: 64
