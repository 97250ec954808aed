_target_: streaming
name: streaming
