# @package _global_
# Associative recall, for a laptop.
defaults:
  - /shared/recall
  - override /data: recall
