_target_: common.data.interference.Interference
keys: 128
values: 64
questions: 1  # per quarter of the context: about itself, and about each earlier quarter
