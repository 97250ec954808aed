_target_: common.eval.perplexity.position
