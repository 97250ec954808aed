_target_: quotes
