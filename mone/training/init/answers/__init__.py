"""`init.name=answers` and `fitted`: memories that are fitted to the answers of training examples.

    start       locates the answers, and runs `trainable` or `fitted` on each layer
    located     a layer's inputs at the answers, in `excerpts` of their contexts
    codes       what is stored of a token
    roles       which heads store which tokens: the write rates and the token gates
    fitting     addresses and values by gradient descent, in the coordinates of `changes`

`fitted` also has linear `addresses`, and a `switch` that it fits on the `asked` questions. No later
layer runs for any of this.
"""
