"""From files to batches.

files -> documents -> tokens, cached by shard -> packed sequences -> each rank's micro-batches
"""
