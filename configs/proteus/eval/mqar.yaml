# For a run of data=mqar.
_target_: common.eval.mqar.mqar
