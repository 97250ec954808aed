"""Training MoNe on the common loop.

building, trainable, continuing    from a config to the model that the loop trains
init/                              the weights before the first step, by `init.name`
losses/                            the losses beside that on the answer, by the `loss` keys
answers, questions                 where a batch's answers and questions stand
coordinates, activations, swapped  preconditioning, the activation cache, and the control
"""
