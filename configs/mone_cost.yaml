# @schema mone.schema.training:CostConfig
# `mone cost`. It takes the keys of `mone train`, of which the backbone and the memory matter.
defaults:
  - mone
  - _self_

out: runs/cost
lengths: [4096, 32768, 131072]  # of the context, in tokens
question_tokens: 64
answer_tokens: 16
measure: false  # also run it, for time and peak memory
repeats: 3
