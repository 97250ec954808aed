_target_: bm25
name: bm25
