import re
from collections import Counter
from importlib import resources

import pytest

from common.base.loss import IGNORED
from common.data.tokenizer import Tokenizer
from common.errors import UserError
from common.tasks.ruler import NEEDLES
from common.tasks.wording import NOISE, PLURALS, WORDINGS
from tests.sources import example_of, source_of

TASKS = [*NEEDLES, "fwe"]


def needles(context, tasks, **keys):
    return source_of("niah_fwe", context=context, tasks=tasks, in_context=False, **keys)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """RULER's settings, over prose whose last fifth is in capitals."""
    prose = tmp_path_factory.mktemp("prose") / "prose.txt"
    prose.write_text("Rain fell on the hill. " * 400 + "SNOW LAY ON THE ROAD. " * 100)
    source = needles(2048, TASKS, haystack=str(prose))
    source.prepare(Tokenizer("bytes"), 1)
    return source


def perfect_reader(example):
    if query := re.search(r"for (.+) mentioned", example.question.text):
        keys = "|".join(map(re.escape, re.split(", (?:and )?", query[1])))
        return ", ".join(re.findall(rf"for (?:{keys}) is: ([\w-]+)", example.context))
    return " ".join(word for word, _ in Counter(example.body.split()).most_common(4)[1:])


@pytest.mark.parametrize("task", TASKS)
def test_a_perfect_reader_scores_one_and_an_echo_does_not(source, task):
    examples = [example_of(source, task, 2000, index) for index in range(30)]
    assert len({example.question.answers for example in examples}) == 30
    assert examples[3] == example_of(source, task, 2000, 3)
    answers = {"niah_multiquery": 4, "niah_multivalue": 4, "fwe": 3}.get(task, 1)
    for example in examples:
        assert len(example.question.answers) == answers
        assert example.score(perfect_reader(example)) == {"match": 1, "strict": 1}
        assert example.score(f"It is: {perfect_reader(example)}. Or 1234567.")["strict"]
        assert example.score("1234567 abcdef") == {"match": 0, "strict": 0}
        assert example.score(example.context) == {"match": 1, "strict": 0}
        if example.depth is not None:
            place = example.body.index(example.question.answers[0]) / len(example.body)
            assert place == pytest.approx(example.depth, abs=0.2)
    # A needle that happens to come first is a right answer, also as an echo.
    assert sum(example.score(example.body)["strict"] for example in examples) <= 4


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("length", [1500, 4096])
def test_a_prompt_and_its_room_just_fit(source, task, length):
    for index in range(10):
        used = source.prompts.count(example_of(source, task, length, index))
        # One more word is up to 6 bytes; one more of FWE's n can add a word of several ranks.
        unit = {"fwe": 39, "niah_single_1": len(NOISE)}.get(task, 6)
        assert 0 <= length - used - source.generator.max_new_tokens(task) <= unit


def test_a_length_that_is_too_short_names_one_that_fits(source):
    with pytest.raises(UserError, match=r"shortest that fits this example is \d+"):
        example_of(source, "niah_multikey_1", 100, 0)
    with pytest.raises(UserError, match="under five words"):
        example_of(source, "fwe", 299, 0)


def test_training_has_none_of_evaluations_keys_or_prose():
    source = needles(
        200,
        ["niah_multikey_1"],
        questions=4,
        wording="bare",
        haystack="words",
        keys=64,
        max_new_tokens=9,
    )
    source.prepare(tokenizer := Tokenizer("bytes"), 1)
    trained = " ".join(
        tokenizer.decode(source.train_sample(0, i).input_ids.tolist()) for i in range(99)
    )
    evaluated = {example_of(source, "niah_multikey_1", 200, i).question.text for i in range(99)}
    assert len(evaluated) > 5 and not evaluated & set(re.findall(r"find \w+", trained))


def test_a_sample_has_its_loss_on_the_answer_alone(source):
    input_ids, targets, context = source.train_sample(0, 1)
    decode = source.prompts.tokenizer.decode
    answer = decode(targets[targets != IGNORED].tolist())
    assert re.fullmatch(r" \d{7}", answer) and f"is:{answer}." in decode(context.tolist())
    assert decode(input_ids.tolist()).endswith(f"provided text is{answer}")
    assert "SNOW" not in decode(context.tolist())
    assert "Rain" not in example_of(source, "niah_single_2", 2000, 0).context


def test_the_wording_is_rulers():
    files = (resources.files("lm_eval") / "tasks" / "ruler").iterdir()
    theirs = "".join(file.read_text() for file in files if file.name.endswith(".py"))
    plural = theirs.replace("{type_needle_v}", "numbers").replace("{query}", "{key}")
    assert all(sentence.strip() in plural for sentence in PLURALS["ruler"].values())
    theirs = re.sub(r"\{type_needle_v(\[:-1\])?\}", "number", theirs.replace("{query}", "{key}"))
    theirs = theirs.replace("Some special magic number are", "A special magic number is")
    theirs = theirs.replace("What are all", "What is").replace(
        "One of the special magic number", "One of the special magic numbers"
    )
    for sentence in (*WORDINGS["ruler"], NOISE):
        assert sentence.strip() in theirs


@pytest.fixture(scope="module")
def bare():
    settings = {"wording": "bare", "haystack": "words", "keys": 512, "values": [1000, 1999]}
    source = needles(200, ["corrected"], max_new_tokens=9, **settings)
    source.prepare(Tokenizer("bytes"), 1)
    return source


def facts_of(example):
    return re.findall(r"(\w+) (\d+)", example.context)


@pytest.mark.parametrize("count", [1, 8, 256])
def test_so_many_facts_with_distinct_keys_and_values(bare, count):
    example = example_of(bare, f"facts_{count}", 4000, 0)
    facts = dict(facts_of(example))
    assert len(facts) == len(set(facts.values())) == count
    assert (facts[example.question.text.split()[-1]],) == example.question.answers


def test_the_oldest_fact_opens_the_context(bare, source):
    for index in range(20):
        in_prose = example_of(source, "oldest_of_16", 2000, index)
        assert (re.search(r"\d+", in_prose.context)[0],) == in_prose.question.answers
        example = example_of(bare, "oldest_of_16", 400, index)
        key, (value,) = example.question.text.split()[-1], example.question.answers
        assert example.context.startswith(f"{key} {value} ") and len(facts_of(example)) == 16


def test_of_a_corrected_fact_the_later_value_counts(bare):
    for index in range(50):
        example = example_of(bare, "corrected", 60, index)
        (key, earlier), (same, later) = facts_of(example)
        assert key == same
        assert example.score(later) == {"match": 1, "strict": 1, "stale": 0}
        assert example.score(f"{earlier} {later}") == {"match": 1, "strict": 0, "stale": 1}


def test_decoys_are_scattered_over_training_prose_alone(tmp_path):
    (prose := tmp_path / "prose.txt").write_text("Rain fell on the hill. " * 500)
    source = needles(2048, ["niah_single_2"], haystack=str(prose), decoys=0.2)
    source.prepare(tokenizer := Tokenizer("bytes"), 1)
    trained_on = tokenizer.decode(source.train_sample(0, 0).context.tolist())
    assert len(set(re.findall(r"\d+", trained_on))) > 10
    example = example_of(source, "niah_single_2", 2000, 0)
    assert tuple(re.findall(r"\d+", example.body)) == example.question.answers


@pytest.mark.parametrize("any_offset", [False, True])
def test_a_needle_splits_a_sentence_only_with_any_offset(any_offset, tmp_path):
    (prose := tmp_path / "prose.txt").write_text("Rain fell on the hill. " * 500)
    source = needles(2048, TASKS, haystack=str(prose), any_offset=any_offset)
    source.prepare(Tokenizer("bytes"), 1)
    bodies = [example_of(source, "niah_single_2", 2000, index).body for index in range(20)]
    assert any(re.search(r"\d\. [a-z]", body) for body in bodies) == any_offset
