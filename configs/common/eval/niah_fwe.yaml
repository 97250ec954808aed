_target_: common.tasks.needles.RulerTask
tasks: [niah_single_2, niah_multikey_1, fwe]
