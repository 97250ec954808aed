# `mone train`. The values here are the paper's; a backbone overrides them with its own recipe.
defaults:
  - _self_
  - data: niah_fwe
  - method: mone
  - trainer: single
  - logger: local
  - backbone: qwen2.5-0.5b
  - recipe: null

out: runs/${method.name}-segment${memory.segment}-seed${seed}
activation_checkpointing: true
workers: auto  # processes that build samples ahead; auto: 2 for a GPU, and none on a CPU
distillation: 0.0
separate_questions: false
adapter_lr_share: 0.05  # the adapters' learning rate, as a fraction of optimizer.lr
same_final_lr: true  # the adapters' rate ends at 1e-5, like the others

memory:
  segment: 512  # tokens per update of the fast weights
  overlap: 0
  heads: 4
  layers: null  # null: all; a number n: the last n; or a list of indices
  rank: 128  # of the adapters (LoRA) on q, k, v and o
  alpha: 128.0
  read_while_writing: true  # a segment's tokens read what earlier segments wrote
  adapt_while_writing: true  # false: segments run through the backbone without the adapters
  momentum: true
  renormalize: true  # each row of the fast weights keeps its norm; without, they can overflow
  renormalize_output: true  # false: W_out is exempt, and adds up its writes
  local_positions: true  # positions start at 0 in every segment and in the question
  sparsity: 0.0  # the weight of the mean log rate in the loss, which silences filler
  sparsity_after: 0.3  # the fraction of the steps before that term begins
  start_rate: 0.002
  start_momentum: 0.5
  start_gate: 0.1
  standardize: false  # start the scales and shifts so that q and k have mean 0 and variance 1
  key_lags: null  # per head: store each value under the token this many positions back; 0: no lag
  blocks: 1  # as in Proteus: the hidden units open in this many blocks, as segments are written
  horizon: null  # the segments over which they open; null: those of data.context
  token_gate: true
  rope: true
  own_adapters: true
  adapted_layers: []  # the backbone's own attention has no adapters
  init: backbone  # the start values come from the backbone's activations
  calibration_samples: 256
  lookback: false
  addressing: 0.0
  silence_filler: true
  copy_suppression: false
  token_values: false
  earlier_entries: true
  early_exit: false

data:
  context: 4096  # the longest training example, in tokens
  batch_size: 16
  micro_batch_size: 4
  validation_samples: 96

optimizer:
  lr: 1.0e-3
  warmup: 0.01524  # 200 steps
  final_lr_share: 0.01

trainer:
  max_steps: 13125  # 30,000 examples for each of 7 lengths
