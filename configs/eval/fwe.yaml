tasks: [fwe]
