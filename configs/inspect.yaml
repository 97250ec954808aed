# @schema mone.schema.verbs:InspectConfig
# `mone inspect`
run: null
context: null
out: null
device: auto
