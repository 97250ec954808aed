# @package _global_
# A check that the pipeline runs, with no download. docs/config.md explains the keys.
scale: smoke
inline: true

mone:
  train: [recipe=tiny, backbone.hidden_size=32, backbone.steps=3, trainer.max_steps=3,
          data.batch_size=6, data.validation_samples=3, init.samples=4]
  eval: [eval.samples=2]
  rag: [method.encoder=RUN/backbone, method.pooling=mean, method.chunk=16]  # RUN: the run's folder
  lengths: [136, 272]
  layers: [2, 1]
  segments: [32, 16]
  study_seeds: [0]
  facts: [1, 256]
  facts_length: 544
  blocks: [4]
  serving_lengths: [136]
  serving_repeats: 1
  # This study alone downloads its backbone, its encoder and SQuAD, unless backbone.name,
  # method.encoder and data.path are given.
  questions_recipe: [recipe=cpu-squad, "data.contexts=[1]"]
  questions_lora: []
  questions_path: null
  questions_rag: [method.encoder=intfloat/e5-small-v2]
  questions_lengths: [256]
  questions_further_lengths: [256]
  questions_cache_factors: [4]
  questions_longbench: [qasper]
