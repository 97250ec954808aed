# @package _global_
defaults:
  - recall-tiny
  - _self_

data: {context: 128, batch_size: 16, micro_batch_size: 16, questions: 2}
