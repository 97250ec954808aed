# `mone reproduce`
defaults:
  - scale: laptop
