_target_: common.tasks.quotes.Quotes
