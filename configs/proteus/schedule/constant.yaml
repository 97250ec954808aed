name: constant
fraction: 0.5  # the fraction of the blocks that is open throughout
