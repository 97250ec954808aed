"""Any model of transformers scores as in one whole pass, and answers as it does alone."""

import pytest
import torch
import torch.nn.functional as F

from common.eval import language_model
from common.eval.language_model import LanguageModel
from tests.helpers import random_ids
from tests.small_models import save_model, small_tokenizer

LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
KINDS = {
    "llama": {},
    "mamba": {"state_size": 4},
    "mamba2": {"state_size": 4, "num_heads": 4, "head_dim": 8, "n_groups": 1, "chunk_size": 32},
    "rwkv": {},  # it ignores the attention mask
    "gemma2": {"head_dim": 8, "final_logit_softcapping": 0.5, "sliding_window": 16},
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 280},
}


@pytest.fixture(scope="module", params=KINDS)
def model(request, tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("model"), small_tokenizer("byte_level", False)
    save_model(folder, tokenizer, request.param, **KINDS[request.param])
    return LanguageModel.from_hub(str(folder), torch.device("cpu"), chat=False)


@torch.no_grad()
def test_losses_are_those_of_one_pass(model, monkeypatch):
    monkeypatch.setattr(language_model, "LOGITS_AT_ONCE", 1)
    tokens, widths = random_ids(2, 301), []
    logits = model.model(tokens[:, :-1], use_cache=False).logits
    head = model.model.get_output_embeddings()
    with head.register_forward_hook(lambda *call: widths.append(call[2].shape[1])):
        losses = model.losses(tokens[:, :-1], tokens[:, 1:])
    expected = F.cross_entropy(logits.mT, tokens[:, 1:], reduction="none")
    torch.testing.assert_close(losses.float(), expected, rtol=0, atol=1e-5)
    assert widths == [256, 44]


@torch.no_grad()
def test_a_batch_is_continued_as_each_prompt_is_by_whole_passes(model):
    prompts = [random_ids(length, seed=seed).tolist() for seed, length in enumerate([3, 290, 3, 9])]
    expected, model.stop = [], []
    model.model.generation_config.eos_token_id = None
    for prompt in prompts:
        tokens = list(prompt)
        for _ in range(3):
            logits = model.model(torch.tensor([tokens]), use_cache=False).logits
            tokens.append(int(logits[0, -1].argmax()))
        expected.append(model.prompts.tokenizer.decode(tokens[len(prompt) :]))
    assert model.decoder.generate(prompts, 3) == expected
