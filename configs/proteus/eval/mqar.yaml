# For a run of data=mqar.
_target_: mqar
