# For a run of data=interference.
_target_: interference
