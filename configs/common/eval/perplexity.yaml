_target_: perplexity
