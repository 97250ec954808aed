# @package _global_
model: {num_heads: 6}  # heads of 128; docs/decisions.md has the source
