# `proteus train`. Later entries override earlier ones, and the command line overrides all.
defaults:
  - _self_
  - schedule: uniform
  - data: stdlib
  - tokenizer: bytes
  - trainer: single
  - logger: local
  - model: titans
  - size: tiny
  - recipe: null

out: runs/${model.name}-${size}-blocks${schedule.blocks}-seed${seed}

schedule:
  horizon: ${data.context}
