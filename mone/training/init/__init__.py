"""The trained weights before the first step. `initialize` chooses by `init.name`:

random       LoRA's usual initialization, with `constants` alone
backbone     `derived` gathers activations, from which `induction` sets each memory
answers      the same, on the places of the answers, and then `fitting`
calibrated   see `calibrated`
"""
