# SQuAD v1.1 from the Hub, with several questions about each paragraph.
defaults:
  - qa
  - _self_

path: rajpurkar/squad
questions: 8
