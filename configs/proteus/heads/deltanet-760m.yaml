# @package _global_
model: {num_heads: 12}  # heads of 128; docs/decisions.md has the source
