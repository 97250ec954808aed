# A run records the version of the defaults that it started with, and resumes with those defaults.
# A change with `if` holds only for configs that have one of the listed values of each key.
version: 5
changes:
  - {version: 2, key: model.mixer, was: titans, now: stable_titans}
  - {version: 2, key: trainer.gradient_norm_limit, was: null, now: 1.0e+6}
  - {version: 2, key: memory.token_gate, was: false, now: true}
  - {version: 2, key: memory.rope, was: false, now: true}
  - {version: 2, key: memory.own_adapters, was: false, now: true}
  - {version: 2, key: memory.adapted_layers, was: null, now: []}
  - {version: 3, key: model.num_heads, was: 12, now: 3,
     if: {size: [125m], model.name: [comba, gated_deltanet, retnet]}}
  - {version: 3, key: model.num_heads, was: 16, now: 4,
     if: {size: [340m], model.name: [comba, gated_deltanet, retnet]}}
  - {version: 3, key: model.num_heads, was: 24, now: 6,
     if: {size: [760m], model.name: [comba, gated_deltanet, retnet]}}
  - {version: 3, key: model.num_heads, was: 32, now: 8,
     if: {size: [1.3b], model.name: [comba, gated_deltanet, retnet]}}
  - {version: 3, key: model.num_heads, was: 12, now: 6,
     if: {size: [125m], model.name: [deltanet]}}
  - {version: 3, key: model.num_heads, was: 16, now: 8,
     if: {size: [340m], model.name: [deltanet]}}
  - {version: 3, key: model.num_heads, was: 24, now: 12,
     if: {size: [760m], model.name: [deltanet]}}
  - {version: 3, key: model.num_heads, was: 32, now: 16,
     if: {size: [1.3b], model.name: [deltanet]}}
  - {version: 3, key: model.value_expansion, was: 1, now: 2}
  - {version: 3, key: data.micro_batch_size, was: 1, now: auto,
     if: {size: [125m, 340m, 760m, 1.3b]}}
  - {version: 3, key: activation_checkpointing, was: true, now: auto, if: {size: [760m, 1.3b]}}
  - {version: 3, key: memory.overlap, was: 0, now: 32}
  - {version: 3, key: memory.earlier_entries, was: true, now: false}
  - {version: 3, key: data.decoys, was: 0.0, now: 0.03}
  - {version: 3, key: trainer.max_steps, was: 600, now: 1000, if: {memory.overlap: [32]}}
  # `reproduce` records the version in its folder's reproduce.json.
  - {version: 3, key: proteus.sizes, was: [tiny], now: [small], if: {scale: [laptop]}}
  - {version: 3, key: proteus.train, now: [], if: {scale: [laptop]},
     was: [trainer.max_steps=400, trainer.val_check_interval=100, data.validation_samples=128]}
  - {version: 3, key: proteus.needles, now: [data.room=40], if: {scale: [laptop]},
     was: [data.wording=short, data.haystack=manual, data.keys=1800, "data.values=[100,999]",
           data.room=40, eval.samples=50]}
  - {version: 3, key: proteus.needle_recipe, was: [], now: [recipe=needle-mix], if: {scale: [laptop]}}
  - {version: 3, key: proteus.needle_lengths, was: [256, 512, 1024], now: [256, 1024, 4096],
     if: {scale: [laptop]}}
  - {version: 3, key: proteus.recall_lengths, was: [128, 256, 512, 1024],
     now: [256, 512, 1024, 2048], if: {scale: [laptop]}}
  - {version: 3, key: proteus.position_length, was: 1024, now: 4096, if: {scale: [laptop]}}
  - {version: 3, key: proteus.horizons, was: [512, 1024], now: [2048, 4096], if: {scale: [laptop]}}
  - {version: 3, key: mone.table1_words_recipe, was: [],
     now: [backbone=smollm2-135m, recipe=cpu-fwe]}
  - {version: 4, key: memory.copy_suppression, was: false, now: true}
  - {version: 4, key: trainer.max_steps, was: 800, now: 1800, if: {memory.copy_suppression: [true]}}
  - {version: 4, key: proteus.study_recipe, was: [], if: {scale: [laptop]},
     now: [model.num_hidden_layers=1, model.start_as_lookup=true, trainer.max_steps=400]}
  - {version: 4, key: proteus.longer_samples, was: null, now: 24, if: {scale: [laptop]}}
  - {version: 4, key: proteus.rates, was: [2.5e-3, 5.0e-3, 1.0e-2], now: [1.5e-2, 3.0e-2, 6.0e-2],
     if: {scale: [laptop]}}
  - {version: 4, key: proteus.capacity_head_dims, was: [16, 32, 64, 128], now: [16, 32, 64],
     if: {scale: [laptop]}}
  - {version: 4, key: proteus.scaling_expansions, was: [2, 4], now: [4], if: {scale: [laptop]}}
  - {version: 4, key: proteus.scaling_contexts, was: [[256, 8], [2048, 1]], now: [[2048, 1]],
     if: {scale: [laptop]}}
  - {version: 4, key: proteus.scaling_steps, was: [300, 2400], now: [800], if: {scale: [laptop]}}
  - {version: 5, key: proteus.capacity, if: {scale: [laptop]},
     was: [size=tiny, model.num_heads=1, model.intermediate_size=128],
     now: [size=tiny, model.num_hidden_layers=1, model.num_heads=1, model.intermediate_size=128]}
