# @schema proteus.schema.training:PrepareConfig
# `proteus prepare`. It takes the keys of `proteus train`, so that one command line serves both.
defaults:
  - proteus
  - _self_
