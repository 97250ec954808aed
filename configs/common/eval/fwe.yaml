_target_: ruler
tasks: [fwe]
