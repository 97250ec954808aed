_target_: qa
