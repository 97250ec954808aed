# @package _global_
# The keys of the training loop, which both methods share.
out: ???
seed: 0
dry_run: false  # estimate the memory per device, and train nothing
compile: false
activation_checkpointing: false  # recompute each layer in the backward pass, to save memory

data:
  context: ???  # tokens per sequence
  batch_size: ???  # sequences per optimizer step, over all devices
  micro_batch_size: ???  # the maximum sequences per device and forward pass
  validation_samples: ???

optimizer:
  _target_: torch.optim.AdamW
  lr: ???
  betas: [0.9, 0.95]
  eps: 1.0e-8
  weight_decay: 0.1
  warmup: 0.01  # a fraction of the steps
  final_lr_share: 0.1  # where the cosine ends

trainer:
  max_steps: ???
  accelerator: auto  # auto: cuda if there is one, else cpu
  num_nodes: 1
  precision: auto  # auto: bf16-mixed on a GPU that has it, else 32-true
  gradient_clip_val: 1.0
  gradient_norm_limit: 1.0e+6  # ten steps in a row above it stop the run; null: never
  log_every_n_steps: 10
  val_check_interval: 1000  # in optimizer steps
  enable_progress_bar: true

checkpoint:
  every: 500
