_target_: stdlib
