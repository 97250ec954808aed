_target_: common.eval.perplexity.perplexity
