# @package _global_
model:
  name: titans
  mixer: titans
  head_dim: 64  # from size=125m up: the smaller sizes set their own heads
