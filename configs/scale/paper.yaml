# @package _global_
# The papers' own recipes. smoke.yaml and laptop.yaml have the same keys.
scale: paper
inline: false  # true: jobs on one device share a process, which spares each the imports

proteus:
  sizes: [760m, 1.3b]  # Table 1 has all; the rest have the first, as the paper names none
  seeds: [0]
  train: [trainer=ddp]  # overrides for every `proteus train`
  eval: [trainer=ddp]  # and for every `proteus eval`
  needles: []  # and for those of the needle tasks
  needle_lengths: [4096, 8192, 16384]
  recall_lengths: [512, 1024, 2048, 4096, 8192, 16384]
  longbench_length: null  # null: the training context, less the new tokens
  position_length: 32768

mone:
  seeds: [0]
  train: [backbone=qwen2.5-0.5b, trainer=ddp]
  eval: [trainer=ddp]
  rag: []  # overrides for method=rag
  lengths: [4096, 8192, 16384, 32768, 65536, 131072]
  layers: [24, 16, 8]  # Figure 4's; the first of each is the main model's
  segments: [512, 256, 128]
