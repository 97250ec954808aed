# @package _global_
defaults:
  - /shared/recurrent

model:
  name: comba
  mixer: comba
