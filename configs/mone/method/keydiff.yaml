_target_: keydiff
name: keydiff
