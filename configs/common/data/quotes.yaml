# Plain text: a passage is written, and one of its sentences is continued from its first words.
_target_: quotes
