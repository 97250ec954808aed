"""The memories in `pretrained/` answer, on the real backbone, what their controls cannot."""

import lzma
import re

import pytest

import mone
from tests.helpers import FIXTURES, ROOT, SMOLLM2, commands_of, downloaded

NEEDLES = {"quiet-harbor": 4821936, "brave-lantern": 7350128, "dusty-violin": 2964715}
FILLER = "The road ran north along the river, and by 1874 most of the mills had closed. " * 20


@pytest.fixture(autouse=True)
def _backbone():
    downloaded(SMOLLM2)


@pytest.mark.parametrize("name", ["ruler", "squad", "squad-aided"])
def test_an_export_is_small_and_names_no_local_path(name):
    files = list((ROOT / f"pretrained/smollm2-135m-{name}").iterdir())
    assert sum(file.stat().st_size for file in files) < 16e6
    assert not re.search(r'"/\w', (files[0].parent / "mone.json").read_text())


def test_the_needle_memory_tells_keys_apart_across_segments():
    reader = mone.load(ROOT / "pretrained/smollm2-135m-ruler")
    facts = [f"One of the special magic numbers for {k} is: {v}. " for k, v in NEEDLES.items()]
    memory = reader.write(FILLER + FILLER.join(facts) + FILLER)
    assert memory.segments > 2
    asked = "the special magic number for {} mentioned in the provided text"
    questions = [f"What is {asked.format(key)}?" for key in NEEDLES]
    prefixes = [f"{asked.format(key).capitalize()} is" for key in NEEDLES]
    for used, expected in ((memory, True), (reader.unwritten(), False)):
        answers = reader.ask_many([used] * len(NEEDLES), questions, 10, prefixes)
        found = [str(value) in text for value, text in zip(NEEDLES.values(), answers, strict=True)]
        assert found == [expected] * len(NEEDLES), answers


def test_a_bare_question_gets_the_number_and_no_more():
    reader = mone.load(ROOT / "pretrained/smollm2-135m-ruler")
    memory = reader.write("It rained. One of the special magic numbers for red-fox is: 4821936.")
    asked = "What is the special magic number for red-fox"
    questions = [f"{asked} mentioned in the provided text?", f"{asked}?"]
    assert reader.ask(memory, questions, 12) == ["4821936"] * 2


def test_the_first_command_of_the_manual_prints_what_it_says(tmp_path, monkeypatch, mone_command):
    page = ROOT / "docs/own-text.md"
    for name in ("pretrained", "docs"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    _, *ask = commands_of(page)[0]
    assert f"prints `{mone_command(*ask).out.strip()}`" in page.read_text("utf-8")


def test_a_stored_memory_of_slots_gives_the_manuals_answers(tmp_path):
    stored = lzma.decompress((FIXTURES / "slots/lighthouse.safetensors.xz").read_bytes())
    (tmp_path / "notes.safetensors").write_bytes(stored)
    reader = mone.load(ROOT / "pretrained/smollm2-135m-squad")
    memory = reader.load_memory(tmp_path / "notes.safetensors")
    both = reader.write("The ferry carries 80 passengers.", memory)
    asked = ["How tall is the tower?", "How many passengers does the ferry carry?"]
    answers = reader.ask(both, [*asked, "Who wrote Hamlet?"])
    assert f"# {answers}" in (ROOT / "docs/own-text.md").read_text("utf-8")
    assert reader.ask(both, "What is the tower made of?") == "granite"
    assert reader.ask(memory, asked) == ["42 metres", "unknown"]
