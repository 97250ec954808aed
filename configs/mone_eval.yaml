# `mone eval`
defaults:
  - _self_
  - eval: niah
  - method: mone

run: null  # a finished run, or an export
out: null  # where results go; null: into the run
device: auto

eval:
  lengths: null  # null: the run's longest training context
  samples: 100
  seed: 0
  controls: false  # also score method=unwritten and method=swapped

data:
  haystack: null  # null: the run's own
