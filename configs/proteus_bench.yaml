# @schema proteus.schema.training:BenchConfig
# `proteus bench`. It takes the keys of `proteus train`, and runs on random weights and tokens.
defaults:
  - proteus
  - _self_

what: null  # any of op, decode and step; null: all
lengths: null  # in tokens; null: data.context
repeats: 3
