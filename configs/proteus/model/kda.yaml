# @package _global_
model:
  name: kda
  mixer: kda
  head_dim: 128  # from size=125m up: the smaller sizes set their own heads
