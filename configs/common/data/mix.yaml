_target_: mix
