# Needles and frequent words, with RULER's settings. docs/config.md explains each key.
_target_: common.data.niah_fwe.NiahFwe  # runs store this name for common/tasks/niah_fwe.py
tasks: [niah_single_2, niah_multikey_1, fwe]
min_context: 1024
length_step: 512
easy_samples: 0  # a curriculum: start with this many samples of the first task at easy_context
easy_context: 1024
questions: 1  # the number of needles that a training example asks about
chat: true  # questions go into the backbone's chat template
wording: ruler  # ruler, distant, short or bare
haystack: essays  # essays, noise, words, manual, or a file or folder of prose
any_offset: false
keys: null
values: [1000000, 9999999]
room: null
fwe_vocabulary: null
fwe_pool: null
