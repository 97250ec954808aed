_target_: common.eval.harness.commonsense
