# @package _global_
# The paper's own recipes. The keys that are not here have the paper's values as their defaults.
scale: paper

mone:
  train: [backbone=qwen2.5-0.5b, trainer=ddp]
  eval: [trainer=ddp]
  # Each entry is a variant that flips one switch of the paper's recipe.
  switches: [memory.read_while_writing=false, memory.momentum=false, memory.renormalize=false,
             memory.local_positions=false, loss.sparsity=0.05]
  questions_recipe: [recipe=squad]
  questions_lora: [adapter_lr_share=0.02]  # plain adapters need a far lower rate than whitened ones
