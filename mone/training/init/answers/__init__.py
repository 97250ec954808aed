"""`init.name=answers` and `fitted`: memories that are fitted to the answers of training examples.

    trainable   and `fitted` are the two initializations
    located     a layer's inputs at the answers, in `excerpts` of their contexts
    codes       what is stored of a token
    roles       which heads store which tokens: the write rates and the token gates
    fitting     addresses and values by gradient descent, in the coordinates of `changes`

No later layer runs for any of this. `fitted` also has linear `addresses`, a `switch` that it fits
on the `asked` questions, and a `read_out` that it fits through the later layers.
"""
