# @schema proteus.schema.evaluation:EvalConfig
# `proteus eval`
defaults:
  - /shared/evaluation
  - _self_
  - eval: perplexity
  - method: icl
  - trainer: single

hf: null  # in place of run: any Hub id or folder
chat: null  # use the tokenizer's chat template, if it has one; null: only with hf=

eval:
  stand_ins: never  # generated rows for the benchmarks that data_dir is `missing`, or `always`

schedule:
  horizon: null  # stretch the openings of the blocks over this many positions

data:
  path: null  # the text for perplexity and position; null: what the run held out
  column: text
  # The needle tasks and FWE; null is RULER's. common/tasks/ruler.py explains each.
  wording: null
  haystack: null
  any_offset: null
  keys: null
  values: null
  room: null
  fwe_vocabulary: null
  fwe_pool: null
