name: constant
fraction: 0.5  # the share of the blocks that is open throughout
