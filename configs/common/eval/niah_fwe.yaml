_target_: ruler
tasks: [niah_single_2, niah_multikey_1, fwe]
