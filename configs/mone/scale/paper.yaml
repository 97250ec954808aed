# @package _global_
# The paper's own recipes. The keys that are not here have the paper's values as their defaults.
scale: paper

mone:
  train: [backbone=qwen2.5-0.5b, trainer=ddp]
  eval: [trainer=ddp]
  questions_recipe: [recipe=squad]
