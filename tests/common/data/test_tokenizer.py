import random
from itertools import chain

import pytest
import tokenizers

from common.data import tokenizer as module
from common.data.tokenizer import Parts, Tokenizer
from common.errors import UserError
from tests.helpers import documents
from tests.small_models import small_tokenizer

TEXT = "\n\n".join(documents(150)) + " 🙂" * 300 + "   1234567890" * 99 + " " * 150 + "end"


def trained(kind):
    """GPT-2's kind splits into words first. Llama-2's does not, and prepends a space."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    if kind == "gpt2":
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:
        steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
        backend.normalizer = tokenizers.normalizers.Sequence(steps)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=150, special_tokens=["</s>"], show_progress=False
    )
    backend.train_from_iterator(TEXT.split("\n\n"), trainer)
    return Tokenizer(kind, Parts(backend, "</s>"))


@pytest.mark.parametrize("kind", ["bytes", "gpt2", "llama2"])
def test_a_stream_has_the_tokens_of_the_whole_text(kind, monkeypatch):
    monkeypatch.setattr(module, "BLOCK", 300)
    monkeypatch.setattr(module, "MARGIN", 100)
    tokenizer = Tokenizer(kind) if kind == "bytes" else trained(kind)
    cuts = sorted(random.Random(0).sample(range(len(TEXT)), 200))
    pieces = [TEXT[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    blocks, whole = list(tokenizer.encode_stream(pieces)), tokenizer.encode(TEXT)
    assert list(chain.from_iterable(blocks)) == whole and len(blocks) > 50
    rows = [row.tolist()[:-1] for row in tokenizer.encode_documents(["a", TEXT])]
    assert rows == [tokenizer.encode("a"), whole]


def test_a_partly_zeroed_chat_template_is_refused(tmp_path):
    Tokenizer("bytes").save(tmp_path)
    (tmp_path / "chat_template.jinja").write_bytes(b"{{ messages[0].content }}" + bytes(9))
    with pytest.raises(UserError, match="missing or damaged: its chat template"):
        Tokenizer.saved_in(tmp_path)


def test_a_chat_template_may_be_edited_but_not_cut_short(tmp_path):
    small_tokenizer("sentencepiece", start=False).save_pretrained(tmp_path / "model")
    Tokenizer.of_model(str(tmp_path / "model")).save(tmp_path)
    whole = (file := tmp_path / "chat_template.jinja").read_text()
    file.write_text(whole.replace("[INST]", "User:"))
    assert "User:" in Tokenizer.saved_in(tmp_path).chat_template
    file.write_text(whole.removesuffix("[/INST]"))
    with pytest.raises(UserError, match="cut short"):
        Tokenizer.saved_in(tmp_path)
