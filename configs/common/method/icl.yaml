_target_: icl
name: icl
