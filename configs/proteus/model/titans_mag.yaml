# @package _global_
defaults:
  - titans
  - _self_

model:
  name: titans_mag
  mixer: titans_mag
