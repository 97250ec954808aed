_target_: mone.methods.Adapted
name: lora
