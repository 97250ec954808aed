# @schema proteus.schema.evaluation:EvalConfig
# `proteus eval`
defaults:
  - /shared/evaluation
  - _self_
  - eval: perplexity
  - method: icl
  - trainer: single

hf: null  # in place of run: any Hub id or folder
chat: null  # use the chat template; null: with hf=, and for a run that was trained with it

eval:
  stand_ins: never  # replace benchmark data with generated rows: never, missing or always

schedule:
  horizon: null  # stretch the openings of the blocks over this many positions

data:
  path: null  # the text for perplexity and position; null: what the run held out
  column: text
  # The needle tasks and FWE. Null uses the run's training settings, or else RULER's.
  wording: null
  haystack: null
  any_offset: null
  keys: null
  values: null
  room: null
  fwe_vocabulary: null
  fwe_pool: null
