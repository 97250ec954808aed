# `mone ask`
defaults:
  - _self_
  - method: mone
