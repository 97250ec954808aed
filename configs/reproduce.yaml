# @schema common.config.verbs:ReproduceConfig
# `proteus reproduce` and `mone reproduce`. Any other key is passed on to the jobs.
defaults:
  - _self_
  - scale: laptop

out: null  # null: runs/<command>-<scale>. Targets in one folder share their runs.
dry_run: false  # list the jobs, with their tokens, FLOPs and disk
