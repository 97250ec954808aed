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
  - optional heads: ${model}-${size}
  - optional tuned: ${data}-${size}
  - recipe: null

out: runs/${model.name}-${size}-blocks${schedule.blocks}-seed${seed}
kernel: auto  # or torch (chunk-parallel), reference (token by token), cpp, fla or triton

model:
  name: ???
  mixer: ???
  hidden_size: ???
  num_hidden_layers: ???
  num_heads: ???
  intermediate_size: null  # null: 12 x hidden_size² parameters per layer, whatever the mixer
  tie_word_embeddings: false
  start_as_lookup: false  # start a recurrent mixer's keys and queries as a lookup of the next token

schedule:
  blocks: 16  # 1 is the base model
  horizon: ${data.context}
  start: 0.0  # the fraction of blocks open from the first position
