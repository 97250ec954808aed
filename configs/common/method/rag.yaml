_target_: common.eval.retrieval.Retrieval
name: rag
encoder: BAAI/bge-large-en-v1.5
# Null uses the encoder's own.
pooling: null
query_prefix: null
passage_prefix: null
chunk: 128
k: [1, 4, 8]  # each gets its own rows, as rag@k
