"""The losses beside that on the answer. Each is a function of the model and a `ForwardPass`.

They are summed over the batch's targets, as the answer's loss is, so that micro-batches add up.
"""
