"""Titans with a norm on the memory's output, for saved models that have `mixer=titans`."""
