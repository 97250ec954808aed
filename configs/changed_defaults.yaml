# A run records the version of the defaults that it began with, and its command keeps those.
version: 2
changes:
  - {version: 2, key: model.mixer, was: titans, now: stable_titans}
  - {version: 2, key: trainer.gradient_norm_limit, was: null, now: 1.0e+6}
