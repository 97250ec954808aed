_target_: longbench
