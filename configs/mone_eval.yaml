# @schema mone.schema.evaluation:EvalConfig
# `mone eval`
defaults:
  - /shared/evaluation
  - _self_
  - eval: niah
  - method: mone
  - trainer: single

precision: auto
chat: true  # for the plain backbone of icl and rag

eval:
  samples: 100

data:
  haystack: null  # null: the run's own
