# @package _global_
model:
  name: gla
  mixer: gla.GLAMixer
  decay_start: 4.0  # a key that ProteusConfig lacks goes to the mixer
