# @package _global_
model:
  name: transformer
  mixer: attention
  head_dim: 64  # from size=125m up: the smaller sizes set their own heads

schedule:
  blocks: 1  # it has no memory, and refuses any other schedule
