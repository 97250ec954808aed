# @schema mone.schema.verbs:WriteConfig
# `mone write`
run: null  # a finished run, or an export
context: null  # a text file
out: null  # the memory file to make, or to replace
memory_file: null  # an earlier memory to write on
device: auto
