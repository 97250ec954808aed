# @package _global_
model:
  name: comba
  mixer: comba
  head_dim: 256  # from size=125m up: the smaller sizes set their own heads
