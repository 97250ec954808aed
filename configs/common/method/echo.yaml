_target_: echo
name: echo
