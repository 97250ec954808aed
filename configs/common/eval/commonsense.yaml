_target_: commonsense
