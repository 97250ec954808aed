# @package _global_
# A check that the pipeline runs, with no download. docs/config.md explains the keys.
scale: smoke
inline: true

proteus:
  sizes: [micro]
  train: [trainer.max_steps=3, model.num_hidden_layers=1]
  eval: [eval.samples=2, eval.stand_ins=always]
  needles: [data.wording=bare, data.haystack=words, data.keys=512, data.max_new_tokens=4]
  needle_lengths: [128, 192]
  recall_lengths: [64, 96]
  longbench_length: 32
  position_length: 128
  study_seeds: [0, 1]
  horizons: [96, 128]
  interference: [size=micro]
  interference_hidden_ratio: 1
  rates: [3.0e-3, 1.0e-2, 3.0e-2]
  further_rates: 0
  layouts_models: [comba]
  head_blocks: 2
  capacity_models: [comba]
  capacity: [size=micro]
  capacity_head_dims: [16, 32]
  capacity_rates: []
  scaling_expansions: [2]
  scaling_contexts: [[32, 8]]
  scaling_steps: [2]
