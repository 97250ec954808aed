name: learned
ramp: 2.0  # in training, a block fades in over ramp * horizon / blocks positions
lr_share: 10.0  # the openings' learning rate, as a multiple of optimizer.lr
