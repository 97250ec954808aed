"""`init.name=fitted`: what is located, what the fitted memory does, and what training leaves."""

from types import SimpleNamespace

import pytest
import torch

from common.base.loss import IGNORED
from mone.model.loading import open_parts
from mone.model.segments import TokenFeatures
from mone.training.answers import AnswerFinder
from mone.training.init import layers
from mone.training.init.answers import excerpts
from mone.training.init.answers.located import locate_answers
from mone.training.init.linalg import classifier
from tests.helpers import SMOLLM2, downloaded
from tests.mone.test_start import started

END = 99
# A token's input shows itself and its position in the text that the backbone read.
POSITIONS = SimpleNamespace(
    layers=[0],
    settings=SimpleNamespace(segment=512),
    backbone=SimpleNamespace(model=SimpleNamespace(embed_tokens=torch.nn.Embedding(100, 1))),
    run_cached=lambda tokens, positions, *_, **__: {
        0: torch.stack(torch.broadcast_tensors(tokens, positions), -1)
    },
    normed=lambda _, x: x,
)


class OneExample:
    """Tokens below 10 are digits, which join into one word."""

    decode = staticmethod(lambda tokens: "".join(str(x) if x < 10 else f" w{x}" for x in tokens))

    def __init__(self, context, *answers):
        self.finder = AnswerFinder(self)
        row = [token for answer in answers for token in (98, *answer, END)]
        self.sample = row[:-1], [IGNORED if token == 98 else token for token in row[1:]], context

    def __getitem__(self, _):
        return self.sample


def test_an_answer_is_taken_with_its_lead_and_its_end_where_excerpts_overlap(monkeypatch):
    monkeypatch.setattr(excerpts, "EXCERPTS", 1.0)
    torch.manual_seed(0)
    context = [50] * 100 + [1, 2, 3, 60] + [50] * 16 + [4, 5, 6, 61] + [50] * 9
    answers = locate_answers(POSITIONS, OneExample(context, [4, 5, 6], [1, 2, 3]), 40, False)
    for answer, expected in zip(answers[0], [[4, 5, 6, 61], [1, 2, 3, 60]] * 40, strict=True):
        tokens, positions = answer.written[answer.sources].T
        assert answer.prompt.tolist() == [98] and answer.targets.tolist() == [*expected[:3], END]
        assert tokens.tolist() == answer.tokens[answer.is_answer].tolist() == expected
        assert positions.min() >= excerpts.LEADS[0]


def test_the_few_kept_occurrences_of_a_word_weigh_as_much_as_all_of_them():
    torch.manual_seed(0)
    counts = {20: 200, 30: 90, 31: 40, 32: 20}
    context = torch.tensor([token for token, count in counts.items() for _ in range(count)])
    examples = OneExample(context[torch.randperm(len(context))].tolist(), [30, 31])
    for answer in locate_answers(POSITIONS, examples, 8, False)[0]:
        assert answer.recurs and len(answer.written) <= 12
        kept = {token: answer.counts[answer.tokens == token].sum().item() for token in counts}
        assert kept == pytest.approx(counts)
        assert set(answer.filler()[:, 0].tolist()) == {20}  # 32 may be a word like the answer's


def test_the_classifier_keeps_spread_out_others_below_zero():
    torch.manual_seed(0)
    wanted, others = 0.1 * torch.randn(200, 8), torch.randn(5000, 8)
    others[:, 0] = -1 - 10 * torch.rand(5000) ** 4  # plain least squares would follow this tail
    weights = classifier(wanted, others)
    of_wanted, of_others = (x @ weights[:-1] + weights[-1] for x in (wanted, others))
    assert of_wanted.min() > 0 > of_others.max()


@pytest.mark.usefixtures("loops_products")
def test_fitted_reads_are_as_strong_after_a_long_text_and_speak_only_in_an_answer(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(layers, "TOKENS", 1024)
    keys = ("recipe=cpu-ruler", "data.haystack=manual", "init.samples=16", "memory.layers=[2]")
    trainable, (needles, words, _), _ = started(tmp_path, downloaded(SMOLLM2), *keys)
    model, memory = trainable.model, trainable.model.memories[2]

    @torch.no_grad()
    def reads(segments):
        state = model.unwritten()
        for _ in range(segments):
            state = model.write(state, words.context)
        positions = torch.arange(words.input_ids.shape[1])[None]
        x = model.normed(2, model.run_layers(words.input_ids, positions, {}, 2)[2])
        features = TokenFeatures(*model.backbone.model.rotary_emb(x, positions))
        read = memory.read(state[2].weights, x, model.attention(2).frozen.q_proj(x), features)
        return read[words.targets != IGNORED]

    @torch.no_grad()
    def disturbance(tokens):
        """By token, the change in the residual stream after the memory, relative to that stream."""
        state, positions = model.write(model.unwritten(), needles.context), torch.arange(64)[None]
        ours, bare = (
            model.run_layers(tokens, positions, model.attachments(each), 3)[3][0]
            for each in (state, None)
        )
        return (ours - bare).norm(dim=-1) / bare.norm(dim=-1)

    unwritten, short, long = reads(0), reads(1), reads(32)
    assert (long - short).norm() < 0.2 * short.norm() < (unwritten - short).norm() / 2
    first = int((needles.targets[0] != IGNORED).nonzero()[0])
    by_token = disturbance(needles.input_ids[:, first - 56 : first + 8])
    assert by_token[:56].median() < 0.01 and by_token[-7:].median() > 0.2


def test_a_fitted_memory_survives_a_checkpoint_and_only_its_entries_go_on_training(
    quick, tmp_path, mone_command
):
    run, export = tmp_path / "run", tmp_path / "export"
    mone_command(*quick, "init.name=fitted", "memory.layers=1", f"out={run}")
    mone_command("export", f"run={run}", f"out={export}")
    before = open_parts(run).tensors
    assert open_parts(next((run / "checkpoints").glob("*.ckpt"))).tensors.keys() == before.keys()
    sizes = ("data.batch_size=2", "data.micro_batch_size=2", "data.validation_samples=2")
    for parent in (run, export):
        out = tmp_path / f"after-{parent.name}"
        mone_command("train", f"init_from={parent}", "trainer.max_steps=2", *sizes, f"out={out}")
        after = open_parts(out).tensors
        moved = {key for key in before if not torch.equal(before[key], after[key])}
        assert {key.split(".")[2] for key in moved} == {"entries"}
    unfrozen = ("init.name=backbone", f"out={tmp_path / 'unfrozen'}")
    error = mone_command("train", f"init_from={run}", *unfrozen, status=2).err
    assert "init.name: fitted there, not fitted here" in error
