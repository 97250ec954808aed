# @package _global_
defaults:
  - override /data: squad  # slots train on questions alone

memory:
  kind: slots
  layers: [5]  # an early one locates answers about as well as a later one, and a text costs less
  overlap: 16  # so that a segment's first tokens know the words before them
  read_while_writing: false
