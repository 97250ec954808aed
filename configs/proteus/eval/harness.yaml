# Any task, group or tag of lm-evaluation-harness, or the path of a task's YAML file.
_target_: harness
