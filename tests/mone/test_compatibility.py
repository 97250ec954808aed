"""A backbone computes its own logits at every length, or is refused for the real cause."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from common.errors import UserError
from mone.model import compatibility
from mone.model.backbone import attach
from mone.schema.model import MemoryKeys
from tests.helpers import random_ids

SETTINGS = MemoryKeys(segment=8, heads=2, rank=2)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
SCALED_QUERIES = {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}}


def backbone(kind, **keys):
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 8}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
    shape |= {"vocab_size": 256, "max_position_embeddings": 128, "pad_token_id": 0}
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **shape | keys)).eval()


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
@pytest.mark.parametrize("rope", [YARN, {"rope_type": "dynamic", "factor": 4.0}])
@torch.no_grad()
def test_an_accepted_backbone_has_its_own_logits_past_its_window(kind, rope):
    frozen, tokens = backbone(kind, rope_parameters=dict(rope)), random_ids(1, 600)
    expected = frozen(tokens).logits
    hidden = attach(frozen, SETTINGS).hidden_states(tokens, None)
    torch.testing.assert_close(frozen.lm_head(hidden), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "keys", "cause"),
    [
        ("ministral3", SCALED_QUERIES, "scales its queries"),
        ("olmo", {"clip_qkv": 100.0}, "clips"),
        ("granite", {"embedding_multiplier": 12.0}, "embeddings"),
        ("granite", {"logits_scaling": 8.0}, "logits"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "rotary"),
    ],
)
def test_a_refusal_names_the_cause(kind, keys, cause):
    with pytest.raises(UserError, match=f"not supported.*{cause}"):
        attach(backbone(kind, **keys), SETTINGS)


def test_a_late_difference_is_measured_even_if_its_setting_is_unknown(monkeypatch):
    monkeypatch.setattr(compatibility, "LATE_SETTINGS", {})
    with pytest.raises(UserError, match="changes with the position"):
        attach(backbone("ministral3", **SCALED_QUERIES), SETTINGS)


def test_a_model_that_was_trained_on_such_a_backbone_still_opens():
    assert attach(backbone("ministral3", **SCALED_QUERIES), SETTINGS, is_stored=True).memories
