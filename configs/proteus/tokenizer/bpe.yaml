name: bpe  # trained on the corpus
vocab_size: 2048
