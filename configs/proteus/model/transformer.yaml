# @package _global_
model:
  name: transformer
  mixer: attention
  rope_theta: 10000.0

schedule:
  blocks: 1  # it has no memory, and refuses any other schedule
