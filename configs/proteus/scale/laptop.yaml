# @package _global_
# Hours per target on two cores. docs/config.md explains the keys.
scale: laptop
inline: true

proteus:
  sizes: [small]
  eval: [eval.samples=100, eval.stand_ins=missing]
  needles: [data.max_new_tokens=40]  # for a UUID
  needle_recipe: [recipe=needle-mix]  # trained only on text, a model this small finds no needle
  needle_lengths: [256, 1024, 4096]
  recall_lengths: [256, 512, 1024, 2048]
  position_length: 4096
  horizons: [2048, 4096]
  # So many steps that the baseline has time to converge.
  interference: [size=tiny, recipe=interference, trainer.max_steps=1200]
  interference_hidden_ratio: 1  # a small memory, so that facts do interfere
  # Without the lookup, a run this short ends worse than one with no memory at all.
  study_recipe: [model.num_hidden_layers=1, model.start_as_lookup=true, trainer.max_steps=400]
  longer_samples: 24
  rates: [1.5e-2, 3.0e-2, 6.0e-2]
  head_blocks: 2
  capacity_models: [comba]
  # One head, and a fixed MLP, so that only the memory grows.
  capacity: [size=tiny, recipe=mqar, model.num_hidden_layers=1, model.num_heads=1,
             model.intermediate_size=128]
  capacity_head_dims: [16, 32, 64]
  capacity_rates: [3.0e-3, 1.0e-2, 3.0e-2]
  scaling_expansions: [4]
  scaling_contexts: [[2048, 1]]
  scaling_steps: [800]
