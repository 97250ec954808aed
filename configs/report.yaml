# @schema common.config.verbs:ReportConfig
# `report DIR`
best_over: null  # a config key, such as optimizer.lr: compare each arm at its own best value of it
