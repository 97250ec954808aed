"""`memory=slots`: a ring of small memories, among which a question is routed by its words.

memory      the state, and how a segment is written to it
answers     how an answer is read from it
lexicon     hashes of words, and the codes in which tokens are stored
bits        the set of hashed words that each slot keeps
networks    the trained parts
"""
