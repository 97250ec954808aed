# @package _global_.model
conv_size: 4
memory_expansion: 1  # multiplies the width of the keys, or Titans' hidden units
write: true  # false: the memory is never written, as a control
