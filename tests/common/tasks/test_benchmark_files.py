"""The files under `eval.data_dir`."""

import json

import datasets
import pytest

from common.errors import UserError
from common.tasks.benchmarks import load_rows
from common.tasks.haystack import Haystack
from common.tasks.needles import local_essays
from common.tasks.stand_ins import stand_in_rows

LAYOUTS = {
    "parquet": lambda rows, stem: rows.to_parquet(f"{stem}.parquet"),
    "csv": lambda rows, stem: rows.to_csv(f"{stem}.csv"),
    "compressed": lambda rows, stem: rows.to_json(f"{stem}.jsonl.gz", compression="gzip"),
    "array": lambda rows, stem: rows.to_json(f"{stem}.json", lines=False, indent=2),
    "saved": lambda rows, stem: rows.save_to_disk(stem),
    "shards": lambda rows, stem: [
        rows.shard(2, index).to_parquet(f"{stem}-0000{index}-of-00002.parquet") for index in (0, 1)
    ],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_rows_and_no_stand_in(tmp_path, layout):
    splits = {"piqa": "validation"} | ({} if layout == "csv" else {"arc_easy": "test"})
    for task, split in splits.items():
        (tmp_path / task).mkdir()
        LAYOUTS[layout](datasets.Dataset.from_list(stand_in_rows(task)), tmp_path / task / split)
        rows, settings = load_rows(task, str(tmp_path), "missing")
        assert rows == stand_in_rows(task) and "stand_in" not in settings
    (tmp_path / "paul_graham_essays").mkdir()
    essays = datasets.Dataset.from_dict({"text": ["one " * 60, "two " * 60]})
    LAYOUTS[layout](essays, tmp_path / "paul_graham_essays/train")
    assert Haystack(local_essays(str(tmp_path))).prose == ["one"] * 60 + ["two"] * 60


def test_two_copies_of_a_split_are_not_chosen_between(tmp_path):
    (tmp_path / "piqa").mkdir()
    for name in ("validation.csv", "validation.parquet"):
        (tmp_path / "piqa" / name).touch()
    with pytest.raises(UserError, match="are both piqa's rows"):
        load_rows("piqa", str(tmp_path))


@pytest.mark.parametrize(
    ("task", "change", "message"),
    [
        ("arc_easy", {"choices": {"A": "x", "B": "y"}}, "`choices` does not have the lists"),
        ("arc_easy", {"choices": {"text": ["x"], "label": ["A", "B"]}}, "`choices` does not have"),
        ("arc_easy", {"answerKey": "E"}, "`answerKey` is not a label"),
        ("hellaswag", {"endings": ["x"], "label": "1"}, "`label` is out of range"),
        ("winogrande", {"sentence": "No gap."}, "`sentence` has no _"),
    ],
)
def test_a_row_that_cannot_be_scored_is_named(tmp_path, task, change, message):
    file = tmp_path / task / ("test.jsonl" if task == "arc_easy" else "validation.jsonl")
    file.parent.mkdir()
    row = stand_in_rows(task)[0]
    file.write_text(f"{json.dumps(row)}\n{json.dumps(row | change)}")
    with pytest.raises(UserError, match=f"{file.name}, line 2: {message}"):
        load_rows(task, str(tmp_path))
