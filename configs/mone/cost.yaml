# `mone cost`. It takes the keys of `mone train`, of which the backbone and the memory matter.
defaults:
  - train
  - _self_

out: runs/cost
