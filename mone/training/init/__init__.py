"""The trained weights before the first step. `initialize` chooses by `init.name`:

random       LoRA's usual initialization, with `constants` alone
backbone     `layers` gathers activations, from which `induction` sets each memory
answers      the same on the places of the answers, and then a fit: see `answers`
fitted       a fit that leaves only the entries to training, also in `answers`
calibrated   see `calibrated`
"""
