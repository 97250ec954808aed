# @schema proteus.schema.verbs:ReproduceConfig
# `proteus reproduce`
defaults:
  - reproduce
