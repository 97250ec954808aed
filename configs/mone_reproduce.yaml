# @schema mone.schema.verbs:ReproduceConfig
# `mone reproduce`
defaults:
  - reproduce
