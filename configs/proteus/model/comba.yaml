# @package _global_
model:
  name: comba
  mixer: comba
  head_dim: 256
