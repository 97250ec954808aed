# @package _global_
# Text with short needle tasks mixed in, for size=small. `data@data.sources.text=` picks the corpus.
defaults:
  - /data@data.sources.text: stdlib
  - /data@data.sources.needles: niah_fwe
  - override /data: mix

model: {start_as_lookup: true}
data:
  # One text has more target tokens than all of a step's needles, so only every second step has one.
  weights: [1, 31]
  batch_size: 16
  micro_batch_size: 1  # the lengths differ, and padding would double the work
  sources:
    needles:
      tasks: [niah_single_2, niah_multikey_1, niah_multiquery, niah_multivalue, niah_single_1]
      min_context: 192
      length_step: 64
      easy_samples: 3000
      easy_context: 96
      chat: false
      wording: short
      haystack: manual
      keys: 512
      values: [10, 99]
      max_new_tokens: 16
trainer: {max_steps: 600}
