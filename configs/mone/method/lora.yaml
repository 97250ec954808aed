_target_: lora
name: lora
