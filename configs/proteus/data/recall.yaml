_target_: common.data.recall.Recall
pairs: 8
keys: 64
values: 64
gap: 32  # the minimum filler between the pairs and the questions; a longer context adds more
