_target_: mone.methods.Echo
name: echo
