# @schema mone.schema.verbs:WriteConfig
# `mone write`
run: null  # a finished run, an export or a checkpoint
context: null  # a text file
out: null  # the memory file to make, or to replace
memory_file: null  # an existing memory file to add the text to
device: auto
