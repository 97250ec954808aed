_target_: common.tasks.longbench.LongBench
