"""Importing this module registers the package's models with transformers' Auto classes."""

import proteus.model
import proteus.pretrained.auto  # noqa: F401
