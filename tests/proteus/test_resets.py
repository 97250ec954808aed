"""With `data.reset_documents=true`, a document has the loss that it has alone."""

import math
from dataclasses import astuple
from itertools import pairwise

import pytest
import torch
from torch.testing import assert_close

import proteus
from common.base.loss import IGNORED
from common.data.tokenizer import Tokenizer
from common.errors import UserError
from common.runs.folder import RunFolder
from common.runs.results import Results
from common.tasks.building import build_source
from common.train.parallelize import parallelize
from proteus.layers.packing import MOST_PADDING, find_documents
from tests.helpers import MODELS, documents, micro_model, random_ids, train_config, write_jsonl

END = 256
RESETS = "data.reset_documents=true"
# Rows that begin inside a document and at one, with lengths that get padded and lengths of 1.
STARTS = ([0, 37, 38, 57], [0, 35, 52, 69])


def packed(starts=STARTS, length=70):
    tokens = random_ids(len(starts), length + 1)
    for row, own in zip(tokens, starts, strict=True):
        row[own[1:]] = END
    tokens[-1, 0] = END
    return tokens[:, :-1], tokens[:, 1:].clone()


def loss_alone(model, inputs, targets):
    """Each document goes through a forward pass of its own, which knows of no resets."""
    total = 0
    for tokens, wanted in zip(inputs, targets, strict=True):
        starts = [at for at, token in enumerate(tokens.tolist()) if token == END or at == 0]
        for begin, end in pairwise([*starts, len(tokens)]):
            logits = model(tokens[None, begin:end], use_cache=False).logits[0]
            total += torch.nn.functional.cross_entropy(logits, wanted[begin:end], reduction="sum")
    return total


def with_gradients(model, loss):
    return loss, torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize(
    "keys",
    [
        *MODELS,
        "titans kernel=torch",
        "swla kernel=reference",
        "comba schedule=learned",
        "comba model.pattern=[comba,window] schedule.axis=values",
    ],
)
def test_a_document_has_the_loss_and_the_gradients_that_it_has_alone(keys):
    model, batch = micro_model(*keys.split(), RESETS).double().train(), packed()
    assert len(find_documents(*batch, END).sources) > batch[0].numel()  # some are padded
    alone = with_gradients(model, loss_alone(model, *batch))
    assert_close(with_gradients(model, model.score(*batch).loss), alone)

    model.config.reset_documents = False
    assert (model.score(*batch).loss - alone[0]).abs() > 1e-3


@pytest.mark.parametrize("mean", [2, 30, 700, 10**6])
def test_any_documents_take_few_batches_and_little_padding(mean):
    is_end = torch.rand(4, 8192, generator=torch.Generator().manual_seed(0)) < 1 / mean
    tokens = is_end * END
    sources, places, shapes = astuple(find_documents(tokens, tokens, END))
    assert torch.equal(sources[places], torch.arange(tokens.numel()))
    assert sum(rows * length for rows, length in shapes) == len(sources)
    assert len(sources) <= (1 + MOST_PADDING) * tokens.numel() and len(shapes) <= 16


def test_the_later_questions_of_a_task_keep_their_context():
    model, (inputs, targets) = micro_model("comba", RESETS), packed()
    targets[0, :20] = IGNORED
    whole = micro_model("comba").score(inputs[:1], targets[:1]).loss
    assert_close(
        model.score(inputs, targets).loss, whole + loss_alone(model, inputs[1:], targets[1:])
    )


def test_other_documents_compile_nothing_new_under_checkpointing():
    graphs, counts = [], []

    def counting(graph, _):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    eager, model = (micro_model("comba", RESETS).train() for _ in range(2))
    for block in parallelize(model, checkpointing=True).repeated_blocks():
        block.compile(backend=counting)
    for starts in (STARTS, ([0], [0]), ([0, 3, 9, 30], [0, 60])):
        batch = packed(starts)
        assert_close(*(with_gradients(m, m.score(*batch).loss) for m in (model, eager)))
        counts.append(len(graphs))
    assert counts[0] == counts[-1] > 0


def test_validation_and_evaluation_reset_as_training_did(tmp_path, proteus_command):
    run, export, child = (tmp_path / name for name in ("run", "export", "child"))
    corpus = write_jsonl(tmp_path / "short.jsonl", documents(600, words=2))
    data = ("data=local", f"data.path={corpus}", "trainer.accelerator=cpu")
    proteus_command("train", "size=micro", "model=comba", *data, RESETS, f"out={run}")
    source = build_source(RunFolder(run).training().data)
    source.prepare(Tokenizer("bytes"), train_samples=1)
    samples = [source.validation_sample(index) for index in range(source.validation_samples)]
    inputs, targets = (torch.stack([torch.from_numpy(s[i]) for s in samples]) for i in (0, 1))
    model, _ = proteus.load(run)
    expected = loss_alone(model, inputs, targets).item() / targets.numel()

    assert RunFolder(run).metrics()[-1]["val/loss"] == pytest.approx(expected, rel=1e-5)
    proteus_command("eval", f"run={run}", "eval=perplexity", f"eval.samples={len(samples)}")
    (row,) = (row for row in Results(run).rows() if row["metric"] == "perplexity")
    assert math.log(row["value"]) == pytest.approx(expected, rel=1e-5)
    model.config.reset_documents = False
    assert model.score(inputs, targets).loss.item() / targets.numel() != pytest.approx(
        expected, rel=1e-4
    )

    proteus_command("export", f"run={run}", f"out={export}")
    proteus_command("train", f"init_from={export}", *data, "trainer.max_steps=1", f"out={child}")
    assert proteus.load(child)[0].config.reset_documents


def test_a_mixture_resets_as_a_whole():
    mixture = ("data=mix", "+data@data.sources.text=stdlib")
    assert train_config(*mixture, RESETS).data.resets_documents
    with pytest.raises(UserError, match="cannot be set for one part"):
        train_config(*mixture, "+data.sources.text.reset_documents=true")
    with pytest.raises(UserError, match="has only tasks"):
        train_config(*mixture, RESETS).data.replace(in_context=False)
