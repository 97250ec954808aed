# @package _global_
defaults:
  - /shared/recurrent

model:
  name: swla
  mixer: swla
  window: 2
