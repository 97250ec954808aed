# @package _global_
model:
  name: retnet
  mixer: retnet
  head_dim: 256
  value_expansion: 2

schedule:
  blocks: 1  # a reference model in the paper; more blocks work too
