# @package _global_
model:
  name: deltanet
  mixer: deltanet
  head_dim: 128  # from size=125m up: the smaller sizes set their own heads

schedule:
  blocks: 1  # a reference model in the paper; more blocks work too
