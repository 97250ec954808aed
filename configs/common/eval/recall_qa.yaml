_target_: recall_qa
