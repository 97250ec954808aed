# @package _global_
# One GPU. `dry_run` estimates up to a night per Proteus target.
defaults:
  - paper
  - _self_

scale: gpu
inline: true

proteus:
  sizes: [medium]
  train: []
  eval: []
  needles: [data.max_new_tokens=40]
  needle_recipe: [recipe=needle-mix, trainer.max_steps=1500, data.batch_size=64,
                  data.micro_batch_size=32, data@data.sources.text=fineweb, "data.weights=[1,15]",
                  data.sources.needles.easy_samples=10000]
  needle_lengths: [1024, 2048, 4096, 8192]
  recall_lengths: [512, 1024, 2048, 4096, 8192]
  position_length: 8192
  horizons: [4096, 8192]
  interference: [size=medium, tokenizer=bytes, tokenizer.vocab_size=4096, trainer.max_steps=1000,
                 data.keys=2048, data.values=1024, data.questions=16, model.start_as_lookup=true]
  rates: [1.0e-3, 2.0e-3, 4.0e-3]
  head_blocks: 8
  scaling_contexts: [[512, 128], [8192, 8]]
  scaling_steps: [625, 10000]
