# `proteus eval`
defaults:
  - /shared/evaluation
  - _self_
  - eval: perplexity
  - method: icl
  - trainer: single
