_target_: mone.methods.InContext
name: icl
