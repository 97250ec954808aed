name: power
exponent: 0.5  # below 1 opens blocks sooner than uniform, above 1 later
