_target_: mone
name: swapped
