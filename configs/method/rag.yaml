_target_: common.eval.retrieval.Retrieval
name: rag
encoder: BAAI/bge-large-en-v1.5
pooling: cls  # as the encoder was trained; e5 wants mean, with "query: " and "passage: "
query_prefix: "Represent this sentence for searching relevant passages: "
passage_prefix: ""
chunk: 128
k: [1, 4, 8]  # each gets its own rows, as rag@k
