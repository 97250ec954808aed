# `mone eval`: time and memory, for several questions about one context.
_target_: serving
tasks: [niah_multikey_1]  # where the context and the questions come from
samples: 5  # repeats
