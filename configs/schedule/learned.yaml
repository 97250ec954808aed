name: learned
ramp: 2.0  # in training a block fades in, over so many times horizon / blocks positions
lr_share: 10.0  # the openings' learning rate, as a multiple of optimizer.lr
