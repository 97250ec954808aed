"""Proteus on models that were pretrained elsewhere."""
