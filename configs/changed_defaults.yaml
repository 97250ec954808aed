# A run records the version of the defaults that it began with, and its command keeps those.
version: 2
changes:
  - {version: 2, key: model.mixer, was: titans, now: stable_titans}
  - {version: 2, key: trainer.gradient_norm_limit, was: null, now: 1.0e+6}
  - {version: 2, key: memory.token_gate, was: false, now: true}
  - {version: 2, key: memory.rope, was: false, now: true}
  - {version: 2, key: memory.own_adapters, was: false, now: true}
  - {version: 2, key: memory.adapted_layers, was: null, now: []}
