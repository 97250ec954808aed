# @package _global_
# Proteus-Titans at 760M on 50B tokens of FineWeb, on every GPU of the node.
# Add model=, size=1.3b or schedule.blocks=1 for the other rows of the paper's Table 1.
defaults:
  - override /size: 760m
  - override /trainer: ddp
