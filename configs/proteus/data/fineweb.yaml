_target_: fineweb
validation_share: 0.002
