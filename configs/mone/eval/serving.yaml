# `mone eval`: time and memory, for several questions about one context.
_target_: mone.verbs.serving.Serving
tasks: [niah_multikey_1]  # where the context and the questions come from
questions: [1, 10, 100]
samples: 5  # repeats
