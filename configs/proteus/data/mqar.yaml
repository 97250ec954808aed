_target_: common.data.mqar.Mqar
keys: 128
values: 64
loads: [4, 8, 24]  # the pairs in a sequence: one of these, at random
questions: 8
