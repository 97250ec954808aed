# @package _global_
model:
  name: gated_deltanet
  mixer: gated_deltanet
  head_dim: 256  # from size=125m up: the smaller sizes set their own heads
  value_expansion: 2
