_target_: common.tasks.needles.RulerTask
tasks: [fwe]
