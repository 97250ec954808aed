_target_: mone
name: mone
