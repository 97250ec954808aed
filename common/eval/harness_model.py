"""lm-evaluation-harness's wrapper of a model, with one start token in every kind of request."""

from unittest.mock import patch

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM


class HarnessModel(HFLM):
    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        """The harness puts a start token before the text itself, so the tokenizer must add none."""
        with patch.object(self, "add_bos_token", False):
            return super().loglikelihood_rolling(requests, disable_tqdm)
