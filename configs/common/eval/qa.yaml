_target_: common.tasks.qa.Qa
