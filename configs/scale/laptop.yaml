# @package _global_
# Hours per target on two cores. docs/config.md explains the keys.
scale: laptop
inline: true

proteus:
  sizes: [small]
  seeds: [0]
  train: []
  eval: [eval.samples=100, eval.stand_ins=missing]
  needles: [data.room=40]  # for a UUID
  needle_recipe: [recipe=needle-mix]  # trained only on text, a model this small finds no needle
  needle_lengths: [256, 1024, 4096]
  recall_lengths: [256, 512, 1024, 2048]
  longbench_length: null
  position_length: 4096
  study_model: titans
  study_seeds: [0, 1, 2, 3, 4]
  horizons: [2048, 4096]
  interference: [size=tiny, trainer.max_steps=1200]  # so that the baseline has time to converge
  interference_hidden_ratio: 1  # a small memory, so that facts do interfere
  tuning_seeds: [100]
  # Without the lookup, a run this short ends worse than one with no memory at all.
  study_recipe: [model.num_hidden_layers=1, model.start_as_lookup=true, trainer.max_steps=400]
  longer_samples: 24
  rates: [1.5e-2, 3.0e-2, 6.0e-2]
  further_rates: 2
  readings_models: [comba, titans]
  readings: [keys, keys-renormalized, values, values-renormalized, heads, heads-renormalized]
  head_blocks: 2
  study_reading: keys
  capacity_models: [comba]
  # One head, and a fixed MLP, so that only the memory grows.
  capacity: [size=tiny, model.num_hidden_layers=1, model.num_heads=1, model.intermediate_size=128]
  capacity_head_dims: [16, 32, 64]
  capacity_rates: [3.0e-3, 1.0e-2, 3.0e-2]
  scaling_models: [comba]
  scaling_expansions: [4]
  scaling_contexts: [[2048, 1]]
  scaling_steps: [800]

mone:
  seeds: [0]
  train: [backbone=tiny]
  eval: [eval.samples=50]
  rag: [method.encoder=intfloat/e5-small-v2, method.pooling=mean, method.chunk=32,
        "method.query_prefix=query: ", "method.passage_prefix=passage: "]
  table1_recipe: [backbone=smollm2-135m, recipe=cpu-ruler-aided]
  table1_words_recipe: [backbone=smollm2-135m, recipe=cpu-fwe]
  table1_lengths: [4096, 32768]
  table1_baselines_up_to: 8192  # SmolLM2's window. At 32K, one answer in context takes minutes.
  lengths: [136, 1088, 4352]  # the other targets train many models, so they use the tiny backbone
  layers: [2, 1]
  segments: [32, 16, 64]
  study_seeds: [0, 1, 2]
  # Without FWE a run takes half the steps, which pays for the seeds.
  study_recipe: ["data.tasks=[niah_single_2,niah_multikey_1]", backbone.steps=400,
                 trainer.max_steps=300]
  facts: [1, 2, 4, 8, 16, 32, 64, 128, 256]
  facts_length: 1088
  switches: [memory.read_while_writing=false, memory.momentum=false, memory.renormalize=false,
             memory.local_positions=false, memory.sparsity=0.05]
  blocks: [2, 4]
  serving_lengths: [1088, 4352, 17408]
  serving_repeats: 3
  questions_recipe: [recipe=cpu-squad]
  questions_lora: [adapter_lr_share=0.02]  # plain adapters need a far lower rate than whitened ones
  questions_path: rajpurkar/squad
  questions_lengths: [512, 1024, 2048, 4096]
  questions_longbench: [multifieldqa_en]
