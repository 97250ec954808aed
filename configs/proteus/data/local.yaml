defaults:
  - /shared/text
  - _self_

_target_: common.data.local.Local
path: null  # parquet, Arrow, JSON, CSV or text: a file, folder or glob
column: text
