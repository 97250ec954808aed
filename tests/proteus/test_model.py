from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from common.base import loss
from common.data.tokenizer import Tokenizer
from common.errors import UserError
from proteus.config import ProteusConfig
from proteus.train import build_model
from tests.helpers import MODELS, RECURRENT, compose, micro_model, random_ids, train_config

SIZES = {"125m": 125e6, "340m": 340e6, "760m": 760e6, "1.3b": 1.3e9}
HEADS = {  # the widths of keys and of values, where they are not 64
    "comba": (256, 256),
    "gated_deltanet": (256, 512),
    "retnet": (256, 512),
    "deltanet": (128, 128),
    "kda": (128, 128),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("size", SIZES)
def test_sizes_are_as_named_and_admit_32_blocks(size, name):
    tokenizer = SimpleNamespace(vocab_size=32000, end_id=0)
    blocks = 1 if name == "transformer" else 32
    config = train_config(f"size={size}", f"model={name}", f"schedule.blocks={blocks}")
    with torch.device("meta"):
        model = build_model(config, tokenizer)
    assert model.num_parameters() == pytest.approx(SIZES[size], rel=0.1)
    assert (model.config.head_dim, model.config.value_dim) == HEADS.get(name, (64, 64))
    assert model.config.num_heads * model.config.head_dim == model.config.hidden_size


def test_a_narrower_model_has_fewer_heads_of_the_same_width():
    def heads(*keys):
        with torch.device("meta"):
            config = build_model(
                train_config("size=760m", "model=comba", *keys), Tokenizer("bytes")
            ).config
        return config.num_heads, config.head_dim

    assert heads("model.hidden_size=768") == (3, 256)
    assert heads("model.head_dim=64") == (24, 64)
    with pytest.raises(UserError, match="does not split into heads of 256"):
        heads("model.hidden_size=640")


def test_a_config_made_in_python_has_the_defaults_of_the_command_line():
    config, keys = ProteusConfig(), compose("size=125m")["model"]
    shared = keys.keys() - {"name", "chunk", "hidden_ratio", "num_heads"}
    assert {key: getattr(config, key) for key in shared} == {key: keys[key] for key in shared}
    assert config.num_heads == 12 and config == ProteusConfig() != ProteusConfig(conv_size=2)


@pytest.mark.parametrize("name", [*RECURRENT, "hope"])
def test_blocks_change_neither_the_parameters_nor_their_start(name):
    def start(blocks):
        torch.manual_seed(0)
        config = train_config(f"model={name}", "size=tiny", f"schedule.blocks={blocks}")
        return build_model(config, Tokenizer("bytes")).state_dict()

    torch.testing.assert_close(start(1), start(32), rtol=0, atol=0)


@pytest.mark.parametrize(("size", "tokens"), [((), 50e9), (("size=1.3b",), 100e9)])
def test_the_papers_recipe_is_one_name(size, tokens):
    config = compose("recipe=paper", *size)
    data, optimizer, trainer = config["data"], config["optimizer"], config["trainer"]
    assert (data["path"], data["context"]) == ("HuggingFaceFW/fineweb", 8192)
    assert data["context"] * data["batch_size"] == 2**19
    assert trainer["max_steps"] * 2**19 == pytest.approx(tokens, rel=1e-4)
    assert (config["schedule"]["blocks"], config["schedule"]["horizon"]) == (16, 8192)
    assert (optimizer["lr"], optimizer["weight_decay"], optimizer["warmup"]) == (4e-4, 0.1, 0.01)
    assert (trainer["precision"], trainer["gradient_clip_val"]) == ("bf16-mixed", 1.0)
    assert "Llama-2" in config["tokenizer"]["name"]


def test_start_values():
    torch.manual_seed(0)
    block = build_model(train_config("model.mixer=titans_v1"), Tokenizer("bytes")).model.layers[0]
    assert block.mixer.w1.std().item() == pytest.approx(1, rel=0.05)
    assert block.mixer.w2.std().item() == pytest.approx(0.05, rel=0.05)
    assert (block.mixer.decay.bias == 6).all()
    assert (block.norm.weight == 1).all()
    ratio = block.mixer.gate_proj.weight.std() / block.mixer.o_proj.weight.std()
    assert ratio.item() == pytest.approx(6**0.5, rel=0.05)
    comba = build_model(train_config("model=comba"), Tokenizer("bytes")).model.layers[0].mixer
    assert (comba.feedback == 0).all()
    assert (comba.correction == 0.02).all()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("tied", [False, True])
def test_saving_and_loading_changes_nothing(tmp_path, name, tied):
    model, ids = micro_model(name, f"model.tie_word_embeddings={tied}"), random_ids(2, 50)
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert torch.equal(loaded(ids).logits, model(ids).logits)
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == tied


@pytest.mark.parametrize("name", MODELS)
def test_every_parameter_gets_a_gradient_in_mixed_precision(name):
    model, ids = micro_model(name).train(), random_ids(2, 50)
    exact = model(ids, labels=ids).loss
    with torch.autocast("cpu", torch.bfloat16):
        mixed = model(ids, labels=ids).loss
    mixed.backward()
    assert mixed.item() == pytest.approx(exact.item(), rel=0.01)
    for key, parameter in model.named_parameters():
        assert parameter.grad.isfinite().all() and parameter.grad.any(), key


@pytest.mark.parametrize("name", RECURRENT)
def test_the_schedule_reaches_the_memory_and_can_be_stretched(name):
    model, ids = micro_model(name), random_ids(1, 50)
    before = model(ids).logits
    model.stretch_horizon(84)
    after = model(ids).logits
    # The second block now opens at position 22, not 11.
    torch.testing.assert_close(after[:, :10], before[:, :10])
    assert not torch.allclose(after[:, 10], before[:, 10], atol=1e-4)
    assert model.config.schedule["horizon"] == 84


@pytest.mark.parametrize("name", RECURRENT)
def test_memory_expansion_widens_the_memory_alone(name):
    base, wide = micro_model(name), micro_model(name, "model.memory_expansion=2")
    widths = [model.model.layers[0].mixer.memory_width for model in (base, wide)]
    assert widths[1] == 2 * widths[0]
    assert wide.config.intermediate_size == base.config.intermediate_size
    assert wide(random_ids(1, 20)).logits.isfinite().all()


def test_heads_and_values_have_widths_of_their_own(tmp_path):
    keys = ("model.num_heads=3", "model.head_dim=8", "model.value_expansion=1.5")
    model, ids = micro_model("comba", *keys), random_ids(1, 20)
    assert model(ids).cache.states[0].memory.shape == (1, 3, 8, 12)
    assert model.model.layers[0].mixer.mixing_flops(20) == 6 * 3 * 8 * 12
    usual = micro_model("comba")
    assert model.num_parameters() == pytest.approx(usual.num_parameters(), rel=0.03)
    model.save_pretrained(tmp_path)
    assert torch.equal(
        AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits, model(ids).logits
    )
    usual.config.num_heads = 4
    assert (usual.config.head_dim, usual.config.to_dict()["head_dim"]) == (8, None)


@pytest.mark.parametrize("head_dim", ["null", 6])
def test_the_transformer_is_llama(head_dim):
    ours = micro_model("transformer", f"model.head_dim={head_dim}")
    shape = ("vocab_size", "head_dim", "hidden_size", "intermediate_size", "num_hidden_layers")
    llama = LlamaForCausalLM(
        LlamaConfig(num_attention_heads=2, **{key: getattr(ours.config, key) for key in shape})
    )
    weights = {}
    for key, tensor in ours.state_dict().items():
        key = key.replace("mlps.0.norm", "post_attention_layernorm").replace("mlps.0", "mlp")
        key = key.replace("mixer", "self_attn")
        key = key.replace(".norm", ".input_layernorm") if "layers" in key else key
        parts = zip("qkv", tensor.chunk(3), strict=True) if "qkv" in key else [("", tensor)]
        weights |= {key.replace("qkv", letter): part for letter, part in parts}
    llama.load_state_dict(weights)
    ids = random_ids(2, 30)
    torch.testing.assert_close(ours(ids).logits, llama(ids).logits)


@pytest.mark.parametrize("name", ["titans", "comba"])
def test_gradients_have_their_weights_strides_as_ddp_wants(name):
    model, ids = micro_model(name), random_ids(2, 32)
    model.score(ids, ids).loss.backward()
    assert [key for key, x in model.named_parameters() if x.stride() != x.grad.stride()] == []


def test_the_loss_in_pieces_equals_the_loss_of_all_logits(monkeypatch):
    monkeypatch.setattr(loss, "LOGITS_AT_ONCE", 257 * 7)
    model, ids, targets = micro_model("comba"), random_ids(2, 30), random_ids(2, 30, seed=1)
    logits = model(ids).logits
    targets[0, :9], targets[1, :5] = loss.IGNORED, logits[1, :5].argmax(-1)
    expected = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
    score = model.score(ids, targets)
    assert score.correct == (logits.argmax(-1) == targets).sum() >= 5
    results = [
        (x, torch.autograd.grad(x, list(model.parameters()))) for x in (score.loss, expected)
    ]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_only_projections_and_embeddings_decay(name):
    model = micro_model(name)
    names = {parameter: key for key, parameter in model.named_parameters()}
    groups = model.parameter_groups()
    assert sorted(names[p] for group in groups for p in group["params"]) == sorted(names.values())
    for group in groups:
        for key in map(names.get, group["params"]):
            spared = "norm" in key or "conv" in key or not key.endswith("weight")
            assert (group.get("weight_decay") == 0) == spared, key


@pytest.mark.parametrize("name", ["comba", "gated_deltanet", "swla"])
@pytest.mark.parametrize("heads", [1, 2, 4])
def test_some_head_starts_with_a_memory_of_a_thousand_tokens(name, heads):
    config = train_config(
        f"model={name}", "size=micro", f"model.num_heads={heads}", "schedule.blocks=1"
    )
    weights = build_model(config, Tokenizer("bytes")).state_dict()
    biases = [value for key, value in weights.items() if key.endswith(".decay.bias")]
    assert biases
    assert all(bias.sigmoid().max() ** 1000 > 1 / 3 for bias in biases)
