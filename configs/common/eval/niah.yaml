# `proteus eval`: all six needle tasks. `mone eval`: niah_single_2 and niah_multikey_1.
_target_: ruler
