# Plain text: a passage is written, and one of its sentences is continued from its first words.
_target_: common.tasks.quotes.Quotes
path: null  # a file, folder or glob
column: text
validation_share: 0.02
chat: false
