defaults:
  - /shared/text
  - _self_

_target_: common.tasks.mix.Mix
paths: []  # corpora, each as for data=local
column: text
sources: null  # further parts by name, such as +data@data.sources.needles=niah_fwe
weights: null  # the fractions of the samples, for `paths` and then `sources`; null: equal
