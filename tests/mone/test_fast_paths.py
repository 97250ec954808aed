"""What makes MoNe fast on a GPU gives the same results, and does the little work that it claims."""

import multiprocessing
from itertools import islice

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from common.data.batches import NO_TOKEN, Batches
from common.data.prefetch import built_ahead
from common.data.tokenizer import Tokenizer
from common.errors import UserError
from common.eval.decoding import greedy, prefill
from common.runs.folder import RunFolder
from common.tasks.prompts import Prompts
from common.train.parallelize import parallelize
from mone.model import writing
from mone.model.attached import Attached
from mone.model.network import MoNe
from mone.model.reader import Reader
from mone.model.segments import Place
from mone.training.activations import ActivationCache
from mone.training.building import untrained_model
from tests.helpers import documents, random_ids
from tests.mone.test_model import PAPERS, SWITCHES, config_of, trainable, trained

TEXT = " ".join(documents(3)).encode("ascii", "ignore").decode()  # a token per character
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def reader_of(model):
    return Reader(model, Prompts(Tokenizer("bytes"), chat=False), "", "")


def test_writing_a_segment_takes_at_most_two_and_a_half_times_the_backbones_operations(monkeypatch):
    class Launches(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += not (func.is_view or func is torch.ops.aten._unsafe_view.default)
            return func(*args, **kwargs or {})

    # One kernel, as on a GPU. The meta device would split it, which flatters the ratio.
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda q, *_, **__: q.neg())
    with torch.device("meta"), torch.no_grad():
        model, counts = untrained_model(config_of(())), {}
        tokens, state = torch.zeros(1, 512).long(), model.unwritten()
        with Launches() as bare:
            model.run_layers(tokens, torch.arange(512)[None], {}, 24)
        for model.stacks in (None, False):
            with Launches() as counts[model.stacks]:
                model.write(state, tokens)
    assert len(state) == 24 and counts[None].count <= 2.5 * bare.count < counts[False].count


@pytest.mark.parametrize("switches", SWITCHES)
def test_every_fast_path_gives_the_state_and_the_gradients_of_the_plain_loop(switches):
    """Batched segments and reused projections, and then also stacked and recomputed layers."""
    model, context = trained(**switches).double(), random_ids(2, 29)
    context[1, 11:] = NO_TOKEN
    parts = [p for p in model.parameters() if p.requires_grad]

    def outcome(write):
        state = write(model, model.unwritten(2), context, Place(tokens=8, segments=1))
        loss = model.hidden_states(random_ids(2, 5, seed=1), state)[..., 0].sum()
        return state, torch.autograd.grad(loss, parts)

    expected = outcome(MoNe.write)
    for model.stacks, model.checkpointing in ((False, False), (True, True)):
        torch.testing.assert_close(outcome(type(model).write), expected, **CLOSE)


def test_stacked_layers_leave_the_same_trace():
    model, traces = trained(**PAPERS).double(), {False: [], True: []}
    for model.stacks in traces:
        model.write(model.unwritten(2), random_ids(2, 12), traces=traces[model.stacks])
    assert len(traces[True]) == 2
    torch.testing.assert_close(traces[True], traces[False], **CLOSE)


@pytest.mark.parametrize("reads", [False, True])
@torch.no_grad()
def test_cached_activations_give_the_state_of_the_plain_loop(reads, tmp_path):
    model = trained(layers=[1, 2], overlap=3, read_while_writing=reads, **PAPERS)
    context = random_ids(2, 29)
    context[1, 11:] = NO_TOKEN
    expected = MoNe.write(model, model.unwritten(2), context)
    model.cache = ActivationCache(model, "a backbone", tmp_path, most_bytes=1e9)
    for _ in ("computed", "read"):
        torch.testing.assert_close(model.write(model.unwritten(2), context), expected, **CLOSE)
        assert list(tmp_path.iterdir())


@torch.no_grad()
def test_layers_are_written_together_under_autocast():
    model, states = trained(**PAPERS), []
    for model.stacks in (False, True):
        with torch.autocast("cpu", torch.bfloat16):
            states.append(model.write(model.unwritten(), random_ids(1, 8)))
    torch.testing.assert_close(*states, rtol=0.05, atol=0.05)


def test_all_24_layers_share_one_graph_for_each_kind_of_call():
    def graphs_of(depth):
        graphs = []
        torch.compiler.reset()
        model = trainable(trained(shape={"num_hidden_layers": depth}, **PAPERS))

        def counting(graph, _):
            graphs.append(graph)
            return graph.forward

        for block in parallelize(model, checkpointing=True).repeated_blocks():
            block.compile(backend=counting)
        projected = []  # by the write itself: only the last layer's attention has not run
        project = model.model.projections
        model.model.projections = lambda index, *x: projected.append(index) or project(index, *x)
        for _ in range(2):
            model.score(random_ids(1, 5), random_ids(1, 5), random_ids(1, 16)).loss.backward()
        assert set(projected) == {depth - 1}
        return graphs

    # A segment and the question, each also in a first layer, whose input needs no gradient.
    graphs = graphs_of(24)
    assert len(graphs) == 4
    for graph in graphs:
        names = " ".join(node.name for node in graph.graph.nodes)
        assert "input_layernorm" in names and "down_proj" in names and "token_gate" in names


@pytest.mark.parametrize("switches", SWITCHES)
def test_texts_that_are_written_as_a_batch_give_the_memories_of_each_alone(switches, monkeypatch):
    monkeypatch.setattr(writing, "TOKENS_AT_ONCE", 48)
    reader = reader_of(trained(**switches).double())  # without renormalising, errors grow fast
    texts = [TEXT[:50], TEXT[50:55], TEXT[55:87]]
    for together, alone in zip(reader.write_many(texts), map(reader.write, texts), strict=True):
        assert (together.tokens, together.segments) == (alone.tokens, alone.segments)
        torch.testing.assert_close(together.state, alone.state, **CLOSE)


@pytest.fixture
def replays(monkeypatch):
    """Stands in for CUDA graphs: a trace of the operations, with one set of output buffers."""

    def record(step, inputs, **_):
        trace = make_fx(step)(*inputs)
        outputs = trace(*inputs)

        def replay(*given):
            count.append(1)
            return tuple(x.copy_(new) for x, new in zip(outputs, trace(*given), strict=True))

        return replay

    count = []
    monkeypatch.setattr(torch.cuda, "make_graphed_callables", record)
    monkeypatch.setattr(writing, "TOKENS_AT_ONCE", 8)
    return count


def test_a_replayed_piece_writes_the_same_and_leaves_earlier_memories_alone(replays, monkeypatch):
    reader = reader_of(trained(overlap=3, layers=2, **PAPERS))
    texts = [TEXT[:64], TEXT[64:109]]
    expected = [reader.write(text).state for text in texts]
    monkeypatch.setattr(writing, "GRAPH_DEVICES", ("cpu",))
    torch.testing.assert_close([reader.write(text).state for text in texts], expected, **CLOSE)
    assert len(replays) == 1 + 4 + 5  # the check, and each whole piece after the fourth


def test_a_graph_that_gives_other_results_is_not_used(replays, monkeypatch):
    reader, text = reader_of(trained()), TEXT[:64]
    expected = reader.write(text).state
    monkeypatch.setattr(writing, "GRAPH_DEVICES", ("cpu",))
    monkeypatch.setattr(torch.cuda, "make_graphed_callables", lambda *_, **__: lambda *x: x[2:])
    with pytest.warns(UserWarning, match="without a CUDA graph: its results differ"):
        torch.testing.assert_close(reader.write(text).state, expected)


def test_under_autocast_every_method_caches_its_keys_in_16_bits():
    model, caches = trained(), []
    model.backbone.model.register_forward_hook(lambda *x: caches.append(x[2].cache))
    with torch.autocast("cpu", torch.bfloat16):
        for attached in (Attached(model, adapted=False), Attached(model, model.unwritten())):
            greedy(attached, [[1, 2, 3]], 1, set())
        prefill(Attached(model, adapted=False), [1, 2, 3])
    kinds = {x.dtype for cache in caches for own in cache.layers for x in (own.keys, own.values)}
    assert len(caches) == 3 and kinds == {torch.bfloat16}


def test_a_run_with_workers_has_the_losses_of_one_without(quick, mone_run, tmp_path, mone_command):
    before = multiprocessing.active_children()
    mone_command(*quick, "workers=2", f"out={tmp_path}")
    ours, theirs = (RunFolder(run).metrics()[-1] for run in (tmp_path, mone_run))
    assert (ours["train/loss"], ours["val/loss"]) == (theirs["train/loss"], theirs["val/loss"])
    assert multiprocessing.active_children() == before


def test_workers_end_with_their_loader_and_pass_on_a_users_error():
    class Source:
        def target_count(self, seed, index):
            return 1

        def train_sample(self, seed, index):
            if index == 50:
                raise UserError("Row 50 is empty.", "Fill it.")
            return [index], [index], None

    before = multiprocessing.active_children()
    batches = Batches(Source(), seed=0, batch_size=2, micro_batch_limit=1)
    loader = built_ahead(batches, range(3, 100), workers=2)
    assert [int(batch.input_ids) for batch in islice(loader, 5)] == [6, 7, 8, 9, 10]
    assert len(multiprocessing.active_children()) == len(before) + 2
    loader.close()
    assert multiprocessing.active_children() == before
    with pytest.raises(UserError, match=r"\ARow 50 is empty.\nFill it.\Z"):
        list(built_ahead(batches, range(100), workers=1))
    assert multiprocessing.active_children() == before
