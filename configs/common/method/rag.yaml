_target_: rag
name: rag
