"""`init.name=answers`: a memory that is fitted to the answers of training examples.

    start       the steps below, in order
    located     the layer's inputs at the answers, in `excerpts` of their contexts
    asked       its inputs on whole questions
    codes       what is stored of a token
    roles       which heads store which tokens: the write rates and the token gates
    addresses   keys, queries and hidden units, in closed form
    fitting     the same by gradient descent, in the coordinates of `changes`
    switch      the entries' keys, which are loud only in an answer

No later layer runs for any of this. Training then learns the entries, and leaves the rest as it is.
"""
