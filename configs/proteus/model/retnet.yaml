# @package _global_
model:
  name: retnet
  mixer: retnet
  head_dim: 256  # from size=125m up: the smaller sizes set their own heads
  value_expansion: 2

schedule:
  blocks: 1  # a reference model in the paper; more blocks work too
