import math
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from common.base.measure import multiply_adds
from common.data.batches import NO_TOKEN
from common.errors import UserError
from common.eval.decoding import greedy
from mone import ops
from mone.model.adapters import Projections
from mone.model.attached import Attached
from mone.model.backbone import PAPERS_SHAPE, attach
from mone.model.segments import Place, Segment, TokenFeatures
from mone.schema.model import Init, MemoryKeys
from mone.training.building import untrained_model
from mone.training.init.constants import set_constants
from mone.training.trainable import TrainableMoNe
from tests.helpers import composer, random_ids

SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "vocab_size": 256}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
SHARED = {"token_gate": False, "rope": False, "own_adapters": False, "adapted_layers": None}
PAPERS = MemoryKeys().model_dump(include=set(SHARED))
SWITCHES = [
    {},
    {"read_while_writing": False},
    {"key_lags": [0, 3]},
    {"overlap": 3, "token_values": True, "earlier_entries": False},
    {"blocks": 3},
    {"blocks": 2, "horizon": 4, "read_while_writing": False},
    {"read_while_writing": False, "adapt_while_writing": False, "layers": [0, 2]},
    PAPERS,
    {"momentum": False, "renormalize": False, "local_positions": False, "layers": 2},
]


def backbone(kind="qwen2", **shape):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SMALL | shape))


def trainable(model, *keys):
    return TrainableMoNe(model, config_of(keys))


@cache
def config_of(keys):
    return composer("mone").load(keys)


def trained(kind="qwen2", shape=None, **settings):
    """A small model with no trained part at its initial value, by default with shared adapters."""
    settings = MemoryKeys(**{"segment": 8, "heads": 2, "rank": 4, "alpha": 4} | SHARED | settings)
    model = attach(backbone(kind, **shape or {}), settings)
    set_constants(model, Init(rate=0.3, gate=1.0))
    for tensor in model.trained_tensors().values():
        tensor.add_(0.1 * torch.randn_like(tensor))
    return model


def test_qwens_shape_has_the_papers_overhead_and_takes_a_training_step():
    frozen = backbone(**PAPERS_SHAPE, initializer_range=0.02)
    size = frozen.num_parameters()
    model = attach(frozen, MemoryKeys(segment=8, **SHARED))
    set_constants(model, Init(rate=0.3, gate=1.0))
    assert 0.064 <= sum(x.numel() for x in model.trained_tensors().values()) / size <= 0.066
    model.checkpointing, wrapped = True, trainable(model)
    start = model.memories[0].start.clone()
    optimizer = torch.optim.AdamW(wrapped.parameter_groups())
    wrapped.score(random_ids(1, 4), random_ids(1, 4, seed=1), random_ids(1, 16)).loss.backward()
    optimizer.step()
    assert all(
        p.grad.isfinite().all() if p.requires_grad else p.grad is None for p in model.parameters()
    )
    assert not torch.equal(model.memories[0].start, start)


def test_the_default_recipe_has_the_papers_parameters_per_layer():
    with torch.device("meta"):
        model = untrained_model(composer("mone").load(["memory.layers=8"]))
    assert round(sum(x.numel() for x in model.trained_tensors().values()) / 1e6, 1) == 12.6


@torch.no_grad()
def test_the_papers_read_is_its_formula():
    """With its own adapter for q, rotary positions, and a gate from the token."""
    model = trained(**PAPERS)
    memory, frozen = model.memories[1], model.backbone.model.layers[1].self_attn.frozen
    x, weights = torch.randn(1, 5, 32), torch.randn(1, 2, 3, 16, 16)
    rotary = model.backbone.model.rotary_emb(x, torch.arange(5)[None])
    actual = memory.read(weights, x, frozen.q_proj(x), TokenFeatures(*rotary))[0]
    up, down = memory.own.up["q_proj"].weight, memory.own.down["q_proj"].weight
    frequencies = model.backbone.model.rotary_emb.inv_freq.repeat(2)
    for t, token in enumerate(x[0]):
        q = F.silu((frozen.q_proj(token) + up @ down @ token) * memory.q_scale + memory.q_shift)
        for head, (unit, (w_in, w_gate, w_out)) in enumerate(
            zip(q.view(2, 16), weights[0], strict=True)
        ):
            turned = (
                torch.complex(*F.normalize(unit, dim=0).chunk(2)) * (1j * t * frequencies).exp()
            )
            turned = torch.cat([turned.real, turned.imag])
            read = w_out @ (F.silu(w_in @ turned) * (w_gate @ turned))
            read = read / read.square().mean().sqrt() * F.silu(memory.token_gate(token))[head]
            expected = read * memory.gate.view(2, 16)[head]
            torch.testing.assert_close(actual[t].view(2, 16)[head], expected, rtol=1e-3, atol=1e-4)


@torch.no_grad()
def test_the_papers_update_and_entry_are_their_formulas():
    model = trained(shape={"num_key_value_heads": 4}, **PAPERS)
    memory, attention = model.memories[1], model.attention(1)
    x, real = torch.randn(1, 5, 32), torch.tensor([[True, True, True, False, False]])
    text = TokenFeatures(
        *model.backbone.model.rotary_emb(x, torch.zeros(1, 5).long())
    )  # no rotation

    def adapted(adapters, name):
        change = adapters.up[name].weight @ adapters.down[name].weight
        return getattr(attention.frozen, name)(x) + x @ change.T

    update = memory.update(model.projections(1, x, text), text, real)
    keys = F.silu(memory.k_scale * adapted(memory.own, "k_proj") + memory.k_shift).view(1, 5, 2, 16)
    expected = (
        keys / keys.norm(dim=-1, keepdim=True),
        F.silu(adapted(memory.own, "v_proj")).view(1, 5, 2, 16),
        F.pad(F.softplus(memory.rate(x[:, :3])), (0, 0, 0, 2)).view(1, 5, 2, 3),
        memory.momentum(x[:, :3]).sigmoid().mean(1),
    )
    torch.testing.assert_close(tuple(update), expected)
    entry = adapted(memory.entries, "k_proj"), adapted(memory.entries, "v_proj")
    torch.testing.assert_close(memory.entry(x, attention), entry)


@pytest.mark.parametrize(
    ("kind", "shape", "switches"),
    [("llama", {}, SWITCHES[3]), ("qwen2", {}, PAPERS), ("qwen3", {"head_dim": 16}, {})],
)
@torch.no_grad()
def test_attaching_by_architecture(kind, shape, switches, monkeypatch):
    monkeypatch.setattr("mone.model.attention.QUERIES_AT_ONCE", 5)
    model, ids = trained(kind, shape, **switches), random_ids(2, 12)
    assert torch.equal(model.backbone(ids).logits, backbone(kind, **shape)(ids).logits)

    state = model.write(model.unwritten(2), random_ids(2, 20, seed=1))
    whole = model.backbone.lm_head(model.hidden_states(ids, state))
    options = {"cache": DynamicCache(), "attachments": model.attachments(state)}
    pieces = [model.backbone(piece, **options).logits for piece in ids.split([5, 1, 1, 5], 1)]
    torch.testing.assert_close(torch.cat(pieces, 1), whole, rtol=0, atol=1e-4)
    unwritten = model.backbone.lm_head(model.hidden_states(ids, model.unwritten(2)))
    assert not torch.allclose(unwritten, whole, atol=1e-2)


@torch.no_grad()
def test_without_earlier_entries_a_token_sees_only_its_own_read():
    for earlier in (True, False):
        model, ids = trained(layers=1, earlier_entries=earlier), random_ids(1, 6)
        memory, state = model.memories[2], model.unwritten()
        before, read = model.hidden_states(ids, state), memory.read
        memory.read = lambda *given, read=read: read(*given).index_fill(1, torch.tensor([2]), 1.0)
        changed = (model.hidden_states(ids, state) != before).any(-1)[0]
        assert changed.tolist() == [False, False, True, earlier, earlier, earlier]


@torch.no_grad()
def test_an_overlap_is_seen_but_not_written():
    model, context, seen = trained(overlap=3, read_while_writing=False), random_ids(1, 16), []
    model.write(model.unwritten(), context, traces=seen)
    stream = model.run_layers(context[:, 5:], torch.arange(11)[None], model.attachments(None), 2)[2]
    expected = model.backbone.model.layers[2].input_layernorm(stream)[0, 3:]
    torch.testing.assert_close(seen[0].inputs[2][0, 1], expected, rtol=1e-4, atol=1e-4)


def test_lagged_heads_decode_a_padded_batch_as_each_row_alone():
    model, prompts = trained(key_lags=[4, 2]), [[5], [7, 8, 9, 10, 11, 12]]
    state = model.write(model.unwritten(2), random_ids(1, 20).expand(2, -1))
    logits = []
    model.backbone.lm_head.register_forward_hook(lambda *call: logits.append(call[2][:, -1]))
    answers = greedy(Attached(model, state), prompts, 4, set())
    decoded = torch.stack(logits, 1)
    for prompt, answer, actual in zip(prompts, answers, decoded, strict=True):
        hidden = model.hidden_states(torch.tensor([prompt + answer[:-1]] * 2), state)[0, -4:]
        torch.testing.assert_close(
            actual, hidden @ model.backbone.lm_head.weight.T, rtol=0, atol=1e-4
        )


def test_a_model_that_only_looks_like_llama_is_refused():
    with pytest.raises(UserError, match="computes something else"):
        attach(backbone("granite", embedding_multiplier=12.0), MemoryKeys())


@pytest.mark.parametrize("switches", SWITCHES)
@torch.no_grad()
def test_a_padded_batch_writes_what_each_row_does_a_segment_at_a_time(switches):
    model, context, lengths = trained(**switches), random_ids(3, 29), (29, 8, 13)
    for row, length in zip(context, lengths, strict=True):
        row[length:] = NO_TOKEN
    together = model.write(model.unwritten(3), context)
    for row, length in enumerate(lengths):
        alone = model.unwritten()
        for first in range(0, length, 8):
            segment = context[None, row, first : min(length, first + 8)]
            lead = context[None, row, first - model.settings.overlap : first] if first else None
            alone = model.write(alone, segment, Place(first, first // 8, lead))
        for layer, fast in together.items():
            torch.testing.assert_close(
                [x[row] for x in fast], [x[0] for x in alone[layer]], rtol=1e-4, atol=1e-4
            )


@pytest.mark.parametrize("switches", SWITCHES)
def test_every_part_gets_the_same_gradient_with_and_without_recomputation(switches):
    model = trained(**switches)
    parts = [p for p in model.parameters() if p.requires_grad]
    gradients = []
    for model.checkpointing in (False, True):
        score = trainable(model).score(
            random_ids(2, 5), random_ids(2, 5, seed=1), random_ids(2, 20, seed=2)
        )
        gradients.append(torch.autograd.grad(score.loss, parts))
    torch.testing.assert_close(*gradients)
    assert all(gradient.any() for gradient in gradients[0])


def test_merged_adapters_write_the_same_for_less():
    model, context = trained(segment=64, alpha=2), random_ids(1, 128)

    def write():
        return model.write(model.unwritten(), context)

    merged = torch.no_grad()(write)
    torch.testing.assert_close(merged(), write(), rtol=1e-4, atol=1e-4)
    assert multiply_adds(merged) < multiply_adds(write)


def test_the_gradient_goes_back_through_every_write():
    model = trained()
    embedding = model.backbone.model.embed_tokens.weight.requires_grad_()
    context = torch.arange(100, 132)[None]
    trainable(model).score(torch.tensor([[1]]), torch.tensor([[2]]), context).loss.backward()
    assert embedding.grad[context[0]].any(1).all() and not embedding.grad[132:].any()


def written_by_hand(memory, segments, words=None):
    """Return the state after each segment of random inputs, and its update."""
    states, updates = [memory.unwritten(1)], []
    for number in range(1, segments + 1):
        segment = Segment(torch.zeros(1, 8).long(), torch.arange(8)[None], number)
        inputs = Projections(*torch.randn(3, 1, 8, 32))
        updates.append(memory.update(inputs, TokenFeatures(None, None, words), segment.real))
        states.append(memory.write(states[-1], updates[-1], segment))
    return states[1:], updates


@torch.no_grad()
def test_with_blocks_the_memory_is_a_narrower_one_that_grows():
    memory = trained(blocks=3, horizon=6).memories[0]
    states, calls = written_by_hand(memory, 7)
    # W_out is transposed here, so that a hidden unit is a row of all three.
    turned = lambda w: torch.cat([w[..., :2, :, :], w[..., 2:, :, :].mT], -3)  # noqa: E731
    weights, q = turned(memory.start).clone(), torch.randn(1, 5, 2, 16)
    velocity = torch.zeros_like(weights)

    def apply(w, x):
        hidden = torch.einsum("hmud,thd->mthu", w[:, :2], x)
        return torch.einsum("thu,hud->thd", F.silu(hidden[0]) * hidden[1], w[:, 2])

    for units, state, call in zip([5, 5, 10, 10, 16, 16, 16], states, calls, strict=True):
        (k, v, rates, momentum), own = (x[0] for x in call), weights[:, :, :units]
        step = torch.zeros_like(own)
        for t in range(8):
            with torch.enable_grad():
                leaf = own.clone().requires_grad_()
                (gradient,) = torch.autograd.grad(-(v[t] * apply(leaf, k[t, None])).sum(), leaf)
            step += rates[t, ..., None, None] * gradient
        velocity[:, :, :units] = momentum.view(2, 1, 1, 1) * velocity[:, :, :units] + step
        for matrix, axis in enumerate((-1, -1, -2)):
            before, after = own[:, matrix], own[:, matrix] - velocity[:, matrix, :units]
            own[:, matrix] = F.normalize(after, dim=axis) * before.norm(dim=axis, keepdim=True)
        torch.testing.assert_close(
            ops.read(state.weights, q)[0], apply(own, q[0]), rtol=1e-3, atol=1e-3
        )


@torch.no_grad()
def test_a_lagged_head_stores_a_value_under_an_earlier_word():
    words = torch.randn(1, 8, 32)
    _, [(keys, *_)] = written_by_hand(trained(key_lags=[0, 3]).memories[0], 1, words)
    torch.testing.assert_close(keys[0, 3:, 1], F.normalize(words[0, :5, 16:], dim=-1))
    assert not keys[0, :3, 1].any() and keys[0, :3, 0].all()


def test_the_sparsity_term_is_the_log_rate_per_target_and_begins_late():
    model = attach(backbone(), MemoryKeys(segment=8, heads=2, rank=4))
    set_constants(model, Init(rate=0.25))
    wrapped = trainable(model, "loss.sparsity=0.5", "trainer.max_steps=10")
    tokens, context, penalties = random_ids(2, 5), random_ids(2, 12), []
    context[1, 3:] = NO_TOKEN
    for step in (3, 4):
        wrapped.begin_step(step)
        penalty = wrapped.score(tokens, tokens, context).penalty
        penalties.append(0 if penalty is None else penalty.item())
    assert penalties == pytest.approx([0, 0.5 * math.log(0.25) * tokens.numel()], rel=1e-4)
