# `proteus eval`
defaults:
  - _self_
  - eval: perplexity
  - method: icl
  - trainer: single

device: ${trainer.accelerator}
