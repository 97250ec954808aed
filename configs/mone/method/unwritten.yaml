_target_: mone
name: unwritten
