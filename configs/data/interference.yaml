_target_: common.data.interference.Interference
keys: 128
values: 64
questions: 1  # that each quarter of the context asks about itself, and about each earlier one
