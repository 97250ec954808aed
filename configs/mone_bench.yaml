# @schema mone.schema.training:BenchConfig
# `mone bench`. It takes the keys of `mone train`, and runs on random weights and tokens.
defaults:
  - mone
  - _self_

what: null  # any of write, answer and step; null: all
lengths: null  # in tokens; null: data.context
repeats: 3
