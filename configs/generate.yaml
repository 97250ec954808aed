# @schema proteus.schema.verbs:GenerateConfig
# `proteus generate`
run: null  # a finished run, an export or a checkpoint
prompt: null
max_new_tokens: 100
do_sample: null  # null: sample if temperature, top_k or top_p is given, else be greedy
temperature: null
top_k: null
top_p: null
num_beams: 1
seed: 0
device: auto
schedule:
  horizon: null  # stretch the openings of the blocks over this many positions
