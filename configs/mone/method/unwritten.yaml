_target_: mone.methods.FromMemory
name: unwritten
