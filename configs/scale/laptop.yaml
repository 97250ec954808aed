# @package _global_
# Up to an hour per command on two cores. paper.yaml explains the keys.
scale: laptop
inline: true

proteus:
  sizes: [tiny]
  seeds: [0]
  train: [trainer.max_steps=400, trainer.val_check_interval=100, data.validation_samples=128]
  eval: [eval.samples=100, eval.stand_ins=missing]
  # RULER's own prompts take more bytes than the training context has.
  needles: [data.wording=short, data.haystack=manual, data.keys=1800, "data.values=[100,999]",
            data.room=40, eval.samples=50]
  needle_lengths: [256, 512, 1024]
  recall_lengths: [128, 256, 512, 1024]
  longbench_length: null
  position_length: 1024

mone:
  seeds: [0]
  train: [backbone=tiny]
  eval: [eval.samples=50]
  rag: [method.encoder=intfloat/e5-small-v2, method.pooling=mean, method.chunk=32,
        "method.query_prefix=query: ", "method.passage_prefix=passage: "]
  lengths: [136, 1088, 4352]
  layers: [1, 2]
  segments: [32, 16, 64]
