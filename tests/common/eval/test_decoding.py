"""What decoding avoids for a GPU's sake."""

from types import SimpleNamespace

import torch
from transformers import LlamaConfig

from common.eval import decoding


def test_long_padded_prompts_go_alone_and_without_cudnn(monkeypatch):
    calls = []

    def generate(tokens, **_):
        calls.append((len(tokens), torch.backends.cuda.cudnn_sdp_enabled()))
        return torch.cat([tokens, tokens[:, -1:]], 1)

    model = SimpleNamespace(generate=generate, device=torch.device("cpu"), config=LlamaConfig())
    decoder = decoding.Decoder(model, SimpleNamespace(tokenizer=SimpleNamespace(decode=str)), [])
    monkeypatch.setattr(decoding, "LARGEST_MASK", 2 * 4**2)
    for lengths, rows in (((3, 4), [2]), ((5, 5), [2]), ((4, 5), [1, 1])):
        calls.clear()
        assert decoder.generate([[n] * n for n in lengths], 1) == [f"[{n}]" for n in lengths]
        assert calls == [(count, False) for count in rows]
    assert torch.backends.cuda.cudnn_sdp_enabled()
