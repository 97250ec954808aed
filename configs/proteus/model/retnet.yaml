# @package _global_
defaults:
  - /shared/recurrent

model:
  name: retnet
  mixer: retnet

schedule:
  blocks: 1  # a reference model in the paper; more blocks work too
