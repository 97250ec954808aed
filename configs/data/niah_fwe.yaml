# Needles and frequent words. These values are RULER's; common/tasks/ruler.py explains each.
_target_: common.data.niah_fwe.NiahFwe  # the name that runs store, of common/tasks/niah_fwe.py
tasks: [niah_single_2, niah_multikey_1, fwe]
min_context: 1024
length_step: 512
easy_samples: 0  # a curriculum: this many samples first, of the first task at easy_context
easy_context: 1024
questions: 1  # how many of an example's needles training asks for
chat: true  # questions go into the backbone's chat template
wording: ruler  # ruler, short or bare
haystack: essays  # essays, noise, words, manual, or a file or folder of prose
any_offset: false
keys: null
values: [1000000, 9999999]
room: null
fwe_vocabulary: null
fwe_pool: null
