"""The memory on its frozen backbone. These two files are the method:

    memory.py    one layer's keys, queries, values, rates, write, read and memory entries
    network.py   a backbone with those memories: writing a context, and answering

The others lie around them:

    attention, adapters, segments      the parts that those two are built from
    variants                           what is not in the paper, and the choice of a memory's class
    fast, stacking, writing            the same writes in less time
    backbone, compatibility            loading a backbone, and checking that MoNe fits it
    loading, reader, state, attached   a saved model, and what a user does with it
"""
