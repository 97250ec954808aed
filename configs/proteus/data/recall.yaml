_target_: recall
keys: 64
