defaults:
  - /shared/text
  - _self_

_target_: common.data.local.Stdlib
