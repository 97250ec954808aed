# @package _global_
model:
  name: gated_deltanet
  mixer: gated_deltanet
  head_dim: 256
  value_expansion: 2
