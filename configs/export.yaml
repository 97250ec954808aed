# @schema common.config.verbs:ExportConfig
# `proteus export`
run: null  # a finished run
out: null  # a new or empty folder
