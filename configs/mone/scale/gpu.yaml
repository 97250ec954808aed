# @package _global_
# One GPU is enough for the paper's scale.
defaults:
  - paper
  - _self_

scale: gpu
inline: true
