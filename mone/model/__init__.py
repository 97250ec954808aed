"""The memory on its frozen backbone. Read `memory` and `network` first: they are the method.

memory      one layer's keys, queries, values, rates, write, read and memory entries
network     a backbone with those memories: writing a context, and answering
attention, adapters, segments    the parts that those two are built from
variants    blocks, lagged heads, token values and shared adapters, which are not in the paper
fast, stacking, writing          the same writes in less time
backbone, compatibility          loading a backbone, and checking that MoNe fits it
loading, reader, state, attached a saved model, and what a user does with it
"""
