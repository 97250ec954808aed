# `mone eval`
defaults:
  - _self_
  - eval: niah
  - method: mone
  - trainer: single

device: ${trainer.accelerator}

eval:
  samples: 100
