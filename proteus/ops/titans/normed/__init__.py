"""The first release's form, with a norm on the memory's output. Saved models keep it."""
