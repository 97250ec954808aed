"""Paths and free text reach the config as they were typed, and come back from its file."""

import random

import pytest
import yaml

from common.cli.literal import split_literal
from common.cli.sweeps import expand
from common.config.fields import Mark
from common.config.values import assign, dotted
from common.errors import UserError
from common.runs import stored
from tests.helpers import SCHEMAS, composer

PIECES = (
    *"a/ .,=:()[]{}'\"\\$#*?~+-@|&!%\n\t\x85\u2028",
    *("${seed}", "\\${", "${oc.env:HOME}", "???", "null", "true", "1e3", "007", "3.50", "0x1f"),
    *("Bücher", "記憶", "😀", "range(1,3)", "glob(*)", "--cfg", "-m", "2024-01-01"),
)
PART = ("data=mix", "+data@data.sources.my-book=qa")


def texts(seed, count, pieces=PIECES):
    generator = random.Random(seed)
    drawn = ("".join(generator.choices(pieces, k=generator.randint(1, 6))) for _ in range(count))
    return [text for text in (*pieces, *drawn) if text != "null"]


def literal_keys(schema):
    return schema.marked(Mark.TEXT) | schema.marked(Mark.PATH)


def test_any_text_is_the_value_of_any_literal_key():
    for schema in SCHEMAS:
        keys = literal_keys(schema)
        for name in (name for name, key in keys.items() if not key.is_list):
            in_part = name.replace("data.", "data.sources.book.", name.startswith("data."))
            for text in texts(name, 20):
                given = [f"{name}={text}", "seed=1", f"+{in_part}={text}"]
                assert split_literal(given, keys) == ({name: text, in_part: text}, ["seed=1"])


def test_every_key_that_names_a_file_is_literal():
    for schema in SCHEMAS:
        for key in schema.all_keys():
            if key.name.endswith(("path", "paths", "_dir", "_file", "_from", "column", "prefix")):
                assert key.name in literal_keys(schema)


def test_a_list_of_paths_is_split_at_its_commas_and_quotes_protect_one():
    keys = literal_keys(composer("proteus").schema)
    plain = [piece for piece in PIECES if piece not in ",'\"" and "," not in piece]
    names = [text.strip() for text in texts(0, 300, plain) if text.strip()]
    for first, second in zip(names, reversed(names), strict=True):
        given = f"""data.paths=[{first}, "{second},'", '"{first}']"""
        assert split_literal([given], keys)[0] == {
            "data.paths": [first, f"{second},'", f'"{first}']
        }
    assert split_literal(["data.paths=[]"], keys)[0] == {"data.paths": []}
    jobs = expand(composer("proteus"), ["data=mix", "data.paths=[a,b],[c]"])
    assert [composer("proteus").compose(job)["data"]["paths"] for job in jobs.values()] == [
        ["a", "b"],
        ["c"],
    ]


def test_texts_survive_composing_saving_and_repeating(tmp_path):
    """Composing is slow, so each command carries many texts."""
    names = ["path", "validation_path", "context_column", "question_prefix", "answer_prefix"]
    keys = [f"data.sources.my-book.{name}" for name in names] + ["out", "backbone.name"]
    drawn = texts(1, 40)
    for start in range(0, len(drawn), len(keys)):
        given = dict(zip(keys, drawn[start:], strict=False))
        if start % (4 * len(keys)) == 0:
            config = composer("mone").compose([*PART, *(f"{k}={v}" for k, v in given.items())])
        else:
            for key, text in given.items():
                assign(config, key, text)
        assert given.items() <= dotted(config).items()
        (file := tmp_path / "config.yaml").write_text(stored.config_text(config), "utf-8")
        assert composer("mone", saved=str(file)).compose() == config
        assert config.items() <= yaml.safe_load(file.read_bytes()).items()


def test_a_path_of_a_part_that_does_not_exist_is_refused():
    with pytest.raises(UserError, match=r"no key data\.sources\.boko\.path"):
        composer("mone").compose([*PART, "data.sources.boko.path=Bücher.txt"])
