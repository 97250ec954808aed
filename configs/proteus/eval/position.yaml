_target_: position
