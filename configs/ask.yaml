# @schema mone.schema.verbs:AskConfig
# `mone ask`
run: null  # a finished run, an export or a checkpoint
memory_file: null
question: null
questions: null  # instead of `question`: a text file with one question per line, or a table
prefix: ""  # the start of the answer, which the model continues
max_new_tokens: 64
device: auto
