# @package _global_
model: {num_heads: 4}  # heads of 256; docs/decisions.md has the source
