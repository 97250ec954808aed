# @package _global_
# The papers' own recipes. The other scales have the same keys.
scale: paper
inline: false  # true: single-device jobs share a process, which saves their import time

mone:
  seeds: [0]
  train: [backbone=qwen2.5-0.5b, trainer=ddp]
  eval: [trainer=ddp]
  rag: []  # overrides for method=rag
  lengths: [4096, 8192, 16384, 32768, 49152, 65536, 98304, 131072]
  layers: [24, 16, 8]  # for Figure 4; the main model uses the first `layers` and `segments`
  segments: [512, 256, 128]
  study_seeds: [0, 1, 2]  # the keys from here on are for the studies
  study_recipe: []  # overrides for their `mone train`
  facts: [1, 2, 4, 8, 16, 32, 64, 128, 256]
  facts_length: 8192
  # Each entry is a variant that flips one switch of the backbone's recipe.
  switches: [memory.read_while_writing=false, memory.momentum=false, memory.renormalize=false,
             memory.local_positions=false, memory.sparsity=0.05]
  blocks: [2, 4, 8]
  serving_lengths: [8192, 32768, 131072]
  serving_repeats: 5
  questions_recipe: [recipe=squad]
  questions_lora: [adapter_lr_share=0.02]  # plain adapters need a far lower rate than whitened ones
  questions_path: rajpurkar/squad
  questions_lengths: [512, 1024, 2048, 4096, 8192, 16384, 32768]
  questions_longbench: [narrativeqa, qasper, multifieldqa_en, hotpotqa, 2wikimqa, musique]
