# `proteus reproduce`
defaults:
  - scale: laptop
