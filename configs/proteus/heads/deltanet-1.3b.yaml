# @package _global_
model: {num_heads: 16}  # heads of 128; docs/decisions.md has the source
