# For a run of data=interference.
_target_: common.eval.interference.interference
