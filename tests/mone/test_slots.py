"""Slots: what they store, that training and answering agree, and that they learn to answer."""

import json
import random

import pytest
import torch
from transformers import AutoTokenizer

import mone
from common.base.loss import IGNORED
from common.data.batches import NO_TOKEN
from common.errors import UserError
from common.runs.results import Results
from mone.cli import main
from mone.model.answering import _inputs
from mone.model.slots import bits
from mone.model.slots.answers import Reading, prompt_before, read_after
from mone.model.slots.lexicon import CODE, Words, code_of, mixed
from mone.model.slots.memory import Ring
from mone.training.slots import example_loss, imbalance, start_logits, written_runs
from mone.verbs.cost import shape_of
from tests.helpers import SMOLLM2, composer, downloaded
from tests.small_models import save_model

NAMES = ("Anna", "Boris", "Clara", "David", "Elena", "Felix", "Greta", "Henry", "Irene", "Jacob")
THINGS = ("bridge", "tower", "mill", "church", "harbour", "school", "garden", "castle", "canal")
KINDS = ("old", "new", "red", "stone", "north", "south", "small", "great", "wooden", "royal")


def fact(generator, title):
    thing = f"{generator.choice(KINDS)} {generator.choice(THINGS)} of {title}"
    name, year = generator.choice(NAMES), str(generator.randint(1000, 1999))
    asked = {f"Who built the {thing}?": name, f"When was the {thing} built?": year}
    return f"The {thing} was built by {name} in {year} and still stands there today.", asked


def save_facts(path, seed, count=240):
    generator, rows = random.Random(seed), []
    for _ in range(count):
        title = "".join(generator.choices("bdfgklmnprstaeiou", k=7)).title()
        context, asked = fact(generator, title)
        rows += [{"context": context, "question": q, "answers": [a]} for q, a in asked.items()]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """A small random backbone, with a real tokenizer."""
    folder = tmp_path_factory.mktemp("slots")
    tokenizer = AutoTokenizer.from_pretrained(downloaded(SMOLLM2))
    save_model(folder / "backbone", tokenizer, hidden_size=64, initializer_range=0.02)
    sizes = ("memory.layers=[1]", "memory.slots=256", "memory.segment=64", "memory.width=32")
    data = (f"data.path={save_facts(folder / 'train.jsonl', 0)}", "data.contexts=[1,5]")
    data += ("data.batch_size=2", "data.validation_samples=2", "data.absent_share=0.25")
    return ("recipe=cpu-squad", f"backbone.name={folder / 'backbone'}", *sizes, *data)


@pytest.fixture(scope="module")
def run(keys, tmp_path_factory):
    out = tmp_path_factory.mktemp("slots") / "run"
    steps = ("trainer.max_steps=120", "optimizer.lr=1e-2", "trainer.accelerator=cpu")
    assert main(["train", *keys, *steps, f"out={out}"]) == 0
    return out


@pytest.fixture(scope="module")
def reader(run):
    return mone.load(run)


@pytest.fixture(scope="module")
def facts():
    generator = random.Random(1)
    return [fact(generator, town) for town in ("Paris", "Oslo", "Cairo", "Lima", "Kyoto", "Quito")]


def test_a_filter_has_its_words_and_few_others():
    generator = torch.Generator().manual_seed(0)
    words = Words(*torch.randint(2**31 - 1, (2, 50, 6), generator=generator))
    real = torch.arange(6).expand(50, -1) < 4
    held = bits.holds(bits.filter_of(words, real), words)  # [runs, R, 2, slots]
    own = held.diagonal(dim1=0, dim2=3)
    assert own[:4].all() and own[4:].float().mean() < 0.02
    assert (held.sum() - own.sum()) / held.numel() < 0.002


def test_stored_memories_keep_their_hashes():
    """Memory files and trained models rest on these values, so they must never change."""
    words = Words(torch.tensor([5]), torch.tensor([7]))
    assert int(mixed(torch.tensor(12345), 678)) == 501685271
    code = [-0.460819, 0.108684, 0.801079, -0.366204]
    assert code_of(torch.tensor(42), 4).tolist() == pytest.approx(code, abs=1e-6)
    filled = bits.filter_of(words, torch.tensor([True])).nonzero()[:, 0]
    assert filled.tolist() == [35, 58, 81, 106]


@torch.no_grad()
def test_the_sums_in_the_slots_weigh_the_tokens_as_the_loss_does(reader, facts):
    model, text = reader.model, " ".join(context for context, _ in facts)
    tokens, prompt = (torch.tensor(reader.tokenizer.encode(x)) for x in (text, "Who built Oslo?"))
    ring = Ring(*(x[0] for x in reader.write(text).state[1]))
    assert len(tokens) > 64 and ring.runs == -(-len(tokens) // 4)
    x = torch.randn(len(prompt), 64, generator=torch.Generator().manual_seed(0))
    reading, runs = Reading(model.slots, ring, x, prompt), written_runs(model, tokens)
    _, route = model.slots.route(x[None], prompt[None], runs.bits, ring.runs)
    weights = (start_logits(route.logits, runs)[0, : len(tokens)] - reading.top).exp()
    expected = torch.zeros_like(reading.starts)
    for place, (weight, token) in enumerate(zip(weights, tokens, strict=True)):
        expected[place // 4, :CODE] += weight * model.slots.lexicon.codes[token]
        expected[place // 4, CODE + place % 4] = weight
    torch.testing.assert_close(
        reading.starts, expected, rtol=1e-3, atol=1e-5 * float(weights.max())
    )


@torch.no_grad()
def test_padding_leaves_no_trace_and_a_full_ring_keeps_its_size(reader):
    model, tokens = reader.model, torch.randint(10, 5000, (2, 2100))
    tokens[1, 70:] = NO_TOKEN
    both = model.write(model.unwritten(2), tokens)[1]
    alone = model.write(model.unwritten(), tokens[1:, :70])[1]
    for ours, expected in zip(both, alone, strict=True):
        torch.testing.assert_close(ours[1:], expected, rtol=1e-3, atol=1e-3)
    assert both.runs.tolist() == [525, 18] and both.starts.shape[1] == 256


@pytest.mark.parametrize(
    "passage",
    [
        " Władysław Łokietek of Łódź",
        " 25000000 dollars or $1,000,000,000.50 in all",
        " New York, New York, and New York State",
        " 1 2 1 3 on May 5, 1990",
        "北京是中国的首都",
        " Αθήνα και Σπάρτη",
    ],
)
@torch.no_grad()
def test_a_passage_is_copied_from_any_place_and_ends_with_the_text(reader, passage):
    slots, wanted = reader.model.slots, reader.tokenizer.encode_continuation(passage)
    for place in (*range(1, 5), 59):  # the last one crosses into the second segment
        lead = reader.tokenizer.encode(" the" * place)
        ring = Ring(*(x[0] for x in reader.write_tokens([lead, wanted]).state[1]))
        start, copied = torch.tensor(place), wanted[:1]
        for _ in range(len(wanted) + 1):
            if (read := read_after(slots, ring, start, torch.tensor(copied))) is None:
                break
            copied.append(int((slots.lexicon.codes @ read[:CODE]).argmax()))
        assert copied == wanted


@torch.no_grad()
def test_a_text_that_repeats_itself_is_declined_as_readily(reader):
    """Twice the slots hold twice the chance matches, which must not count as evidence."""
    tokens, prompt = list(range(1000, 1064)), torch.tensor(reader.prompt("Who built it?"))
    x, logits = torch.randn(len(prompt), 64, generator=torch.Generator().manual_seed(0)), []
    for repeats in (8, 16):
        ring = Ring(*(x[0] for x in reader.write_tokens([tokens * repeats]).state[1]))
        ring = ring._replace(bits=ring.bits.zero_(), starts=ring.starts.sign().abs())
        logits.append(float(Reading(reader.model.slots, ring, x, prompt).absent()))
    assert logits[0] == pytest.approx(logits[1], abs=0.01)


def test_a_full_ring_warns_and_keeps_the_newest_text(reader, facts):
    filler = reader.write_tokens([range(1000, 1000 + reader.model.slots.capacity)])
    with pytest.warns(UserWarning, match="keeps only the last 1,024 tokens"):
        full = reader.write(facts[0][0], filler).state[1]
    alone = reader.write(facts[0][0]).state[1]
    for name in ("starts", "follows", "bits"):
        new, old = getattr(full, name).split([int(alone.runs), 256 - int(alone.runs)], 1)
        assert torch.equal(new, getattr(alone, name)[:, : new.shape[1]])
        assert torch.equal(old, getattr(filler.state[1], name)[:, new.shape[1] :])


def test_questions_that_are_all_absent_give_every_weight_a_gradient(run):
    """DDP fails otherwise."""
    reader = mone.load(run)
    slots, prompt = reader.model.slots.requires_grad_(), reader.prompt("Who built it?")
    tokens = torch.tensor([*prompt, int(slots.lexicon.unknown), reader.tokenizer.end_id])
    targets = tokens[1:].masked_fill(torch.arange(len(tokens) - 1) < len(prompt) - 1, IGNORED)
    example_loss(reader.model, torch.arange(500, 520), tokens[:-1], targets).backward()
    assert [name for name, weight in slots.named_parameters() if weight.grad is None] == []


def test_a_static_cache_and_a_tuple_give_the_same_tokens(reader, facts):
    model = reader.model_with(reader.write(facts[0][0]))
    prompt = torch.tensor([reader.prompt(next(iter(facts[0][1])))])
    usual = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": 4, "use_cache": True}
    tokens = model.generate(prompt, **usual)
    assert torch.equal(model.generate(prompt, cache_implementation="static", **usual), tokens)
    assert model(prompt, return_dict=False)[0][0, -1].argmax() == tokens[0, prompt.shape[1]]


def test_longbench_asks_slots_in_their_own_wording(run, tmp_path, mone_command):
    tasks = ("eval=longbench", "eval.tasks=[qasper]", "eval.stand_ins=always", "eval.samples=2")
    mone_command("eval", f"run={run}", *tasks, f"out={tmp_path}")
    assert {row["n"] for row in Results(tmp_path).rows()} == {2}


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("data.answer_prefix=Reply:", "data.answer_prefix: Answer: there, Reply: here"),
        ("memory=paper", "has memory.kind=slots, and this command has paper"),
    ],
)
def test_a_child_keeps_the_kind_and_the_prefix(run, key, cause, tmp_path, mone_command):
    assert cause in mone_command("train", f"init_from={run}", key, f"out={tmp_path}", status=2).err


def test_the_default_state_is_smaller_than_the_papers(keys):
    config = composer("mone").load([key for key in keys if key.startswith(("r", "b", "memory.l"))])
    assert config.memory.slots * config.memory.run == 32768
    assert sum(x.numel() for x in shape_of(config).unwritten()[1]) <= 14.4e6


def test_they_learn_to_answer_among_distractors_and_to_decline(run, tmp_path, mone_command):
    rows = save_facts(tmp_path / "test.jsonl", seed=1, count=40)
    tasks = ("eval.tasks=[qa_document,qa_absent]", "eval.lengths=512", "eval.samples=24")
    shared = ("eval.questions_per_document=6", "eval.controls=true", f"out={tmp_path}/scores")
    mone_command("eval", f"run={run}", "eval=qa", f"data.path={rows}", *tasks, *shared)
    scores = {
        (row["task"], row["method"], row["metric"]): row["value"]
        for row in Results(tmp_path / "scores").rows()
    }
    assert scores["qa_document", "mone", "exact_match"] > 0.7
    assert scores["qa_document", "swapped", "exact_match"] < 0.15
    assert scores["qa_document", "unwritten", "wrongly_declined"] == 1
    assert scores["qa_absent", "mone", "declined"] > 0.7


@torch.no_grad()
def test_no_answer_type_takes_over(reader, facts):
    """If one type takes all answers, a question's kind no longer chooses among a slot's tokens."""
    text, asked = facts[0]
    ring, uses = Ring(*(x[0] for x in reader.write(text).state[1])), []
    for question in asked:
        prompt = torch.tensor(reader.prompt(question))
        route = Reading(reader.model.slots, ring, _inputs(reader.model, [prompt])[0], prompt).route
        use = (route.logits[0].exp() * ring.starts[..., CODE:].sum(-1)).sum(0)
        uses.append(use / use.sum())
    assert torch.stack(uses).mean(0).max() < 0.25
    assert imbalance(torch.eye(4) * 20) == pytest.approx(0, abs=1e-3)
    assert imbalance(torch.eye(4)[[0, 0]] * 20) > 5


def test_a_file_and_a_batch_give_the_same_answers(reader, facts, tmp_path):
    memory = None
    for context, _ in facts:
        memory = reader.write(context, memory)
    memory.save(tmp_path / "memory.safetensors")
    questions = [question for _, asked in facts for question in asked]
    alone = [reader.ask(memory, question) for question in questions]
    assert len(set(alone)) > 4
    assert reader.ask(mone.Memory.open(tmp_path / "memory.safetensors"), questions) == alone
    others = [memory, reader.unwritten()]
    assert reader.ask_many(others, questions[:1] * 2) == [alone[0], "unknown"]


@torch.no_grad()
def test_outside_an_answer_the_model_is_its_backbone(reader, facts):
    memory, encode = reader.write(facts[0][0]), reader.tokenizer.encode
    prompt = encode("Some text. Question: Who built it? Answer:")
    tokens = torch.tensor([[*prompt, *encode(" Anna"), reader.tokenizer.end_id, *encode("More.")]])
    ours, bare = reader.model_with(memory)(tokens).logits, reader.model.backbone(tokens).logits
    differs = ~torch.isclose(ours, bare, atol=1e-5).all(-1)[0]
    assert differs.nonzero()[:, 0].tolist() == [len(prompt) - 1, len(prompt)]


def test_a_question_is_found_after_an_earlier_answer(reader):
    prompt = reader.prompts.question("Question: Who?", "Answer:")
    tokens = [*prompt, 500, reader.tokenizer.end_id, *prompt, 500]
    found = prompt_before(reader.model.slots, tokens, len(tokens) - 1)
    assert tokens[found] == prompt and found.stop == len(tokens) - 1
    with pytest.raises(UserError, match="after ' Answer:'"):
        reader.require_answerable(prompt[:-2])


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("memory.blocks=2", "is for the paper's layer"),
        ("memory.layers=[0,1]", "Slots read one layer"),
        ("memory.run=7", "must be a multiple"),
        ("init.name=answers", "its own initialization"),
        ("memory.adapted_layers=[0]", "have no adapters"),
        ("data.tasks=[qa_paragraph,qa_document]", "would skip some sizes"),
        ("data.answer_prefix=", "follow a fixed prefix"),
    ],
)
def test_keys_that_slots_cannot_honour_are_refused(keys, key, cause):
    others = [each for each in keys if each.partition("=")[0] != key.partition("=")[0]]
    with pytest.raises(UserError, match=cause):
        composer("mone").load([*others, key])


def test_other_commands_take_slots_or_refuse_them(keys, run, tmp_path, mone_command):
    mone_command("train", *keys, "dry_run=true", f"out={tmp_path}/dry")
    mone_command("export", f"run={run}", f"out={tmp_path}/export")
    more = ("trainer.max_steps=1", "trainer.accelerator=cpu", f"out={tmp_path}/more")
    mone_command("train", *keys, f"init_from={tmp_path}/export", *more)
    stems = (mone.load(each).model.slots.lexicon.stems for each in (run, tmp_path / "more"))
    assert torch.equal(*stems)
    (text := tmp_path / "text.txt").write_text("Some text.")
    refused = [("cost", *keys), ("bench", *keys), ("inspect", f"run={run}", f"context={text}")]
    for command in refused:
        assert "slots" in mone_command(*command, f"out={tmp_path}/refused", status=2).err
