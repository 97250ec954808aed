# @package _global_
# Hours per target on two cores. docs/config.md explains the keys.
scale: laptop
inline: true

mone:
  train: [recipe=tiny]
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
  # Without FWE a run takes half the steps, which pays for the seeds.
  study_recipe: ["data.tasks=[niah_single_2,niah_multikey_1]", backbone.steps=400,
                 trainer.max_steps=300]
  facts_length: 1088
  blocks: [2, 4]
  serving_lengths: [1088, 4352, 17408]
  serving_repeats: 3
  questions_recipe: [recipe=cpu-squad]
  questions_lora:
    - memory.adapted_layers=[0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29]
    - optimizer.lr=6e-3
  questions_rag: [method.encoder=intfloat/e5-small-v2]
  questions_lengths: [512, 1024, 2048, 4096]
  questions_longbench: [multifieldqa_en]
