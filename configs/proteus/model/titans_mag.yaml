# @package _global_
model:
  name: titans_mag
  mixer: titans_mag
  head_dim: 64
