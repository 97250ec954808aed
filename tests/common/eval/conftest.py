import json

import pytest

from common.eval.decoding import Decoder
from tests.small_models import save_encoder

THINGS = ["rakes", "lamps", "ropes", "kettles"]


@pytest.fixture(scope="session")
def qa_file(tmp_path_factory):
    """Rows whose contexts and questions all differ in length."""
    rows = [
        {
            "context": "The yard is wet. " * (2 + 3 * n) + f"Shed {n} holds {thing}.",
            "question": "Well, " * 4 * n + f"what is in shed {n}?",
            "answers": [thing],
        }
        for n, thing in enumerate(THINGS)
    ]
    path = tmp_path_factory.mktemp("qa") / "rows.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture
def short_answers(monkeypatch):
    generate = Decoder.generate

    def shortened(self, rows, _, cache=None):
        return generate(self, rows, 3, cache)

    monkeypatch.setattr(Decoder, "generate", shortened)
