_target_: common.eval.method.Echo
name: echo
