"""The control that each validation adds, and the adapters' learning rate."""

import pytest
import torch

import mone
from common.base.loss import IGNORED
from common.config.data import Data
from common.data.batches import NO_TOKEN
from common.data.tokenizer import Tokenizer
from common.runs.folder import RunFolder
from common.tasks.building import build_task_source
from mone.training.swapped import Swapped, idle_memory_warning
from tests.common.tasks.test_held_out import PARAGRAPHS, save_rows
from tests.helpers import composer


def test_the_swapped_loss_is_that_of_the_next_context_of_the_same_task(quick, mone_run):
    model = (reader := mone.load(mone_run)).model
    source = build_task_source(composer("mone").load(quick[1:]).data)
    source.use_tokenizer(reader.tokenizer)
    losses = []
    for index in range(3):
        question, targets, _ = map(torch.tensor, source.validation_sample(index))
        context = torch.tensor(source.validation_sample(index + len(source.tasks)).context)
        with torch.no_grad():
            state = model.write(model.unwritten(), context[None])
            logits = model.backbone.lm_head(model.hidden_states(question[None], state))[0]
        each = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
        losses.append(each[targets != IGNORED])
    row = RunFolder(mone_run).metrics()[-1]
    assert row["val/swapped_loss"] == pytest.approx(torch.cat(losses).mean().item(), rel=1e-5)
    assert row["val/swapped_loss"] != row["val/loss"]


@pytest.mark.parametrize(("length", "has_other"), [(400, True), (8192, False)])
def test_a_question_never_gets_a_context_with_its_answer(length, has_other, tmp_path):
    """A long `qa_document` holds every validation paragraph."""
    rows = save_rows(tmp_path / "rows.jsonl", PARAGRAPHS)
    keys = {"_target_": "qa", "path": rows, "validation_share": 0.2}
    keys |= {"tasks": ["qa_document"], "context": length, "min_context": length, "chat": False}
    sizes = {"validation_samples": 4, "batch_size": 1, "micro_batch_size": 1}
    source = build_task_source(Data.parse(keys | sizes))
    source.prepare(tokenizer := Tokenizer("bytes"), 0)
    for index in range(4):
        context = Swapped(source).validation_sample(index).context.tolist()
        assert (context != [NO_TOKEN]) == has_other
        answer = source.validation_example(index).question.answers[0]
        assert not has_other or answer not in tokenizer.decode(context)


@pytest.mark.parametrize(
    ("loss", "step", "warns"), [(1.95, 100, True), (1.95, 99, False), (1.85, 1000, False)]
)
def test_a_memory_must_help_after_a_tenth_of_the_steps(loss, step, warns):
    metrics = {"val/loss": loss, "val/swapped_loss": 2.0}
    assert bool(idle_memory_warning(metrics, step, 1000)) == warns


def test_a_run_that_learns_nothing_says_so(quick, tmp_path, mone_command):
    said = mone_command(*quick, "optimizer.lr=1e-30", f"out={tmp_path}").err
    assert "After 6 of 6 steps the memory does not help" in said
    assert "does not help" in RunFolder(tmp_path).record()["validation_warning"]


def test_every_learning_rate_ends_near_the_papers(quick, tmp_path, mone_command):
    shorter = ("trainer.max_steps=40", "data.batch_size=1", "data.context=64")
    mone_command(*quick, *shorter, "optimizer.lr=1e-3", "adapter_lr_share=0.05", f"out={tmp_path}")
    checkpoint = torch.load(tmp_path / "checkpoints/step-00000040.ckpt", weights_only=True)
    rates = [group["lr"] for group in checkpoint["optimizer_states"][0]["param_groups"]]
    assert rates == pytest.approx([1e-5] * 3, rel=0.2)
