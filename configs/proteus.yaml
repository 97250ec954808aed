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
  - optional tuned: ${data}-${size}
  - recipe: null

out: runs/${model.name}-${size}-blocks${schedule.blocks}-seed${seed}
seed: 0
kernel: auto  # auto, torch (chunk-parallel) or reference (token by token)
compile: false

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
  start: 0.0  # the share of blocks open from the first position

data:
  context: ???  # tokens per sequence
  batch_size: ???  # sequences per optimizer step, over all devices
  micro_batch_size: ???  # the most sequences that one device takes at once
  validation_samples: ???

optimizer:
  _target_: torch.optim.AdamW
  lr: ???
  betas: [0.9, 0.95]
  eps: 1.0e-8
  weight_decay: 0.1
  warmup: 0.01  # a share of the steps
  final_lr_share: 0.1  # where the cosine ends

trainer:
  max_steps: ???
  accelerator: auto  # auto: cuda if there is one, else cpu
  num_nodes: 1
  precision: auto  # auto: bf16-mixed on a GPU that has it, else 32-true
  gradient_clip_val: 1.0
  log_every_n_steps: 10
  val_check_interval: 1000  # in optimizer steps
  enable_progress_bar: true

checkpoint:
  every: 500
