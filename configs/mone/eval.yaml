# `mone eval`
defaults:
  - /shared/evaluation
  - _self_
  - eval: niah
  - method: mone
  - trainer: single

eval:
  samples: 100
