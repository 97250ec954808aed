"""lm-evaluation-harness's wrapper of a model, with one start token in every kind of request."""

from functools import cached_property
from typing import Any
from unittest.mock import patch

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM


class HarnessModel(HFLM):
    @cached_property
    def _encoded(self) -> dict[tuple[str, bool | None], list[int]]:
        return {}

    def tok_encode(self, string: str, *arguments: Any, **options: Any) -> list[int]:
        """The harness encodes a question again for each choice, and so does our count of tokens."""
        if arguments or options:
            return super().tok_encode(string, *arguments, **options)
        if (key := (string, self.add_bos_token)) not in self._encoded:
            self._encoded[key] = super().tok_encode(string)
        return list(self._encoded[key])

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        """The harness puts a start token before the text itself, so the tokenizer must add none."""
        with patch.object(self, "add_bos_token", False):
            return super().loglikelihood_rolling(requests, disable_tqdm)
