# @package _global_
defaults:
  - /shared/recurrent

model:
  name: gated_deltanet
  mixer: gated_deltanet
