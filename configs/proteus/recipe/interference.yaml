# @package _global_
# Recall by where in the context a fact was written and asked, for a laptop.
defaults:
  - /shared/recall
  - override /data: interference

data: {context: 128, batch_size: 16, micro_batch_size: 16, questions: 2}
