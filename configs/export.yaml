# @schema common.config.verbs:ExportConfig
# `proteus export`
run: null  # a finished run, an export or a checkpoint
out: null  # a new or empty folder
