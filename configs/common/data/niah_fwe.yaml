# Needles and frequent words, with RULER's settings.
_target_: niah_fwe
min_context: 1024
length_step: 512
chat: true
