# @package _global_
# The papers' own recipes. The other scales have the same keys.
scale: paper
inline: false  # true: single-device jobs share a process, which saves their import time

proteus:
  sizes: [760m, 1.3b]  # Table 1 uses every size; the other targets use the first
  seeds: [0]
  train: [trainer=ddp]  # overrides for every `proteus train`
  eval: [trainer=ddp]  # overrides for every `proteus eval`
  needles: []  # overrides for evaluating the needle tasks
  needle_recipe: []  # overrides that mix needles into the training of Table 2's models
  needle_lengths: [4096, 8192, 16384]
  recall_lengths: [512, 1024, 2048, 4096, 8192, 16384]
  longbench_length: null  # null: the training context minus the new tokens
  position_length: 32768
  study_model: titans  # the keys from here on are for the studies
  study_seeds: [0, 1, 2, 3, 4]
  horizons: [16384, 32768]  # the horizons to stretch to; at most position_length
  # Overrides for the runs on data=interference.
  interference: [size=125m, trainer.max_steps=2000, data.keys=8192, data.values=1024,
                 data.questions=64, model.start_as_lookup=true, model.tie_word_embeddings=true]
  interference_hidden_ratio: 4
  tuning_seeds: [100]
  study_recipe: []
  longer_samples: null
  rates: [2.0e-4, 4.0e-4, 8.0e-4]
  further_rates: 2
  readings_models: [comba, titans]
  readings: [keys, keys-renormalized, values, values-renormalized, heads, heads-renormalized]
  head_blocks: 3  # which divides the heads of Comba and of Titans at 125m and 760m
  study_reading: keys
  capacity_models: [comba, titans]
  # Two layers and a vocabulary of 8,192, as in zoology.
  capacity: [size=tiny, model.hidden_size=256, model.num_heads=2, model.intermediate_size=512,
             tokenizer.vocab_size=8192, data.keys=4096, data.values=4095, data.context=1024,
             "data.loads=[16,64,256,448]", data.questions=64, data.batch_size=64,
             data.micro_batch_size=64, trainer.max_steps=4000]
  capacity_head_dims: [16, 32, 64, 128]
  capacity_rates: [1.0e-3, 3.0e-3, 1.0e-2]
  scaling_models: [comba]
  scaling_expansions: [2, 4]
  scaling_contexts: [[2048, 256], [32768, 16]]
  scaling_steps: [5960, 23842]  # a sixteenth and a quarter of 760m's
