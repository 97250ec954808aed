_target_: interference
