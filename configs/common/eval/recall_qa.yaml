_target_: common.tasks.recall_qa.RecallQa
