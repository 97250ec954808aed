# @package _global_
defaults:
  - /shared/recurrent

model:
  name: deltanet
  mixer: deltanet

schedule:
  blocks: 1  # a reference model in the paper; more blocks work too
