"""`method=bm25`: answer in context, from the chunks that share rare words with the question."""

import logging
import re
from importlib.metadata import version

import numpy as np
import Stemmer
from numpy.typing import NDArray

from common.eval.method import Model
from common.eval.retrieval import FromChunks, Index
from common.tasks.overlap import split_words

LABEL = re.compile(r"^\s*Question:")  # it would find the chunks that have this word


class Bm25(FromChunks[Model]):
    """Lucene's BM25 as bm25s has it (k1 = 1.5, b = 0.75), with English stop words and stems."""

    def __init__(self, reader: Model, name: str, chunk: int, k: list[int]) -> None:
        import bm25s  # only now, as it starts JAX where that is installed

        super().__init__(reader, name, chunk, k)
        logging.getLogger("bm25s").setLevel(logging.WARNING)
        self.new_index, self.stop_words = bm25s.BM25, set(bm25s.stopwords.STOPWORDS_EN_PLUS)
        self.stemmer = Stemmer.Stemmer("english")

    def loaded(self) -> list[object]:
        return [*super().loaded(), version("bm25s"), version("PyStemmer")]

    def terms(self, text: str) -> list[str]:
        """Unlike bm25s' own, these include single digits and the characters of Chinese."""
        return self.stemmer.stemWords([w for w in split_words(text) if w not in self.stop_words])

    def _index(self, context: str) -> Index:
        chunks = self._chunks(context)
        terms = list(map(self.terms, chunks))
        if not any(terms):  # bm25s cannot index that
            return Index(chunks, lambda _: np.zeros(len(chunks), np.float32), 0)
        index = self.new_index()
        index.index(terms, create_empty_token=False, show_progress=False)

        def nearness(query: str) -> NDArray[np.float32]:
            asked = index.get_tokens_ids(self.terms(LABEL.sub("", query)))
            return index.get_scores_from_ids(asked)

        arrays = sum(index.scores[part].nbytes for part in ("data", "indices", "indptr"))
        return Index(chunks, nearness, arrays + len("".join(index.vocab_dict).encode()))
