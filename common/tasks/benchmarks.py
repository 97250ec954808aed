"""The rows of public benchmarks: from the Hub, from `eval.data_dir`, or generated stand-ins."""

import glob
from pathlib import Path
from typing import NamedTuple

from common.base.hashing import digest
from common.config.values import Values
from common.data.documents import READERS, kind_of, read_objects, whole_characters
from common.data.hub import load_split
from common.data.shards import find_files
from common.errors import UserError
from common.tasks.stand_ins import stand_in_rows

Kind = type | tuple[object, ...]  # a column's type, or its possible values


class Benchmark(NamedTuple):
    hub_id: str
    config: str | None
    split: str
    columns: dict[str, Kind]
    optional: tuple[str, ...] = ()  # text columns that are read if they are present


def _texts(names: str) -> dict[str, Kind]:
    return dict.fromkeys(names.split(), str)


_ARC = _texts("question answerKey") | {"choices": dict}
COMMONSENSE = {
    "wikitext": Benchmark(
        "EleutherAI/wikitext_document_level", "wikitext-2-raw-v1", "test", _texts("page")
    ),
    "lambada_openai": Benchmark("EleutherAI/lambada_openai", "default", "test", _texts("text")),
    "piqa": Benchmark(
        "baber/piqa", None, "validation", _texts("goal sol1 sol2") | {"label": (0, 1)}
    ),
    "hellaswag": Benchmark(
        "Rowan/hellaswag",
        None,
        "validation",
        _texts("activity_label ctx_a ctx_b") | {"endings": list, "label": ("0", "1", "2", "3")},
    ),
    "winogrande": Benchmark(
        "allenai/winogrande",
        "winogrande_xl",
        "validation",
        _texts("sentence option1 option2") | {"answer": ("1", "2")},
    ),
    "arc_easy": Benchmark("allenai/ai2_arc", "ARC-Easy", "test", _ARC),
    "arc_challenge": Benchmark("allenai/ai2_arc", "ARC-Challenge", "test", _ARC),
    "social_iqa": Benchmark(
        "lighteval/siqa",
        None,
        "validation",
        _texts("context question answerA answerB answerC") | {"label": ("1", "2", "3")},
    ),
    "boolq": Benchmark(
        "aps/super_glue", "boolq", "validation", _texts("question passage") | {"label": (0, 1)}
    ),
}
RECALL_QA = {
    task: Benchmark(f"hazyresearch/based-{name}", None, "validation", _texts("text value"), (part,))
    for task, name, part in (
        ("swde", "swde-v2", "key"),
        ("squad_completion", "squad", "context"),
        ("fda", "fda", "key"),
    )
}
# THUDM/LongBench needs a loading script, which `datasets` no longer runs. This is lm_eval's copy.
LONGBENCH = {
    task: Benchmark(
        "Xnhyacinth/LongBench",
        task,
        "test",
        _texts("context question") | {"answers": list},
        ("answer_prefix",),
    )
    for task in ("narrativeqa", "qasper", "multifieldqa_en", "hotpotqa", "2wikimqa", "musique")
}
BENCHMARKS = COMMONSENSE | RECALL_QA | LONGBENCH
OTHER_NAMES = {"question": "input"}  # LongBench's own name for it
LOCAL_COPIES = "Or give local copies with eval.data_dir=."


class Rows(NamedTuple):
    rows: list[Values]
    settings: Values  # for the results: which rows these were


def local_file(data_dir: str, task: str, split: str) -> Path:
    return Path(data_dir).expanduser() / task / f"{split}.jsonl"


def local_copy(data_dir: str, task: str, split: str) -> str | None:
    """Return where a split's rows are: a file of any format, the Hub's shards or a folder."""
    usual = local_file(data_dir, task, split)
    if usual.is_file():
        return str(usual)
    found = [
        str(file) for file in sorted(usual.parent.glob(f"{split}.*")) if kind_of(file) in READERS
    ]
    if any(usual.parent.glob(shards := f"{split}-[0-9]*-of-[0-9]*")):
        found.append(str(Path(glob.escape(str(usual.parent)), shards)))
    if (usual.parent / split).is_dir():
        found.append(str(usual.parent / split))
    if len(found) > 1:
        raise UserError(f"{found[0]} and {found[1]} are both {task}'s rows.", "Keep one of them.")
    return found[0] if found else None


def uses_stand_in(task: str, data_dir: str | None, stand_ins: str) -> bool:
    """Return whether generated rows take a benchmark's place. Refuse a file that is lacking."""
    if stand_ins == "always" or data_dir is None:
        return stand_ins == "always"
    if not Path(data_dir).expanduser().is_dir():
        raise UserError(f"eval.data_dir={data_dir} is not a folder.", "Check the path.")
    where = data_dir, task, BENCHMARKS[task].split
    is_missing = local_copy(*where) is None
    if is_missing and stand_ins == "never":
        raise UserError(
            f"{local_file(*where)} does not exist.",
            f"Save the rows of {BENCHMARKS[task].hub_id} there, as JSON Lines or in another "
            f"table format, or leave out {task}.",
        )
    return is_missing


def load_rows(task: str, data_dir: str | None = None, stand_ins: str = "never") -> Rows:
    """Return a benchmark's rows, with the columns that its task reads."""
    benchmark, is_stand_in = BENCHMARKS[task], uses_stand_in(task, data_dir, stand_ins)
    if data_dir is not None and not is_stand_in:
        source = str(local_copy(data_dir, task, benchmark.split))
        files = find_files("eval.data_dir", source, column=None)
        located = [pair for file in files for pair in read_objects(file, [*benchmark.columns])]
    else:
        source = benchmark.hub_id
        found = stand_in_rows(task) if is_stand_in else _from_hub(benchmark)
        located = [(f"{source}, row {number}", row) for number, row in enumerate(found, 1)]
    if not located:
        raise UserError(f"{source} has no rows.", "Write one JSON object per line.")
    rows = [
        {name: _column(row, name, kind, where) for name, kind in benchmark.columns.items()}
        for where, row in located
    ]
    settings = {"data": digest(rows)} | ({"stand_in": True} if is_stand_in else {})
    for ours, (where, row) in zip(rows, located, strict=True):
        _require_an_answer(ours, where)
        given = {key.strip().lower() for key, value in row.items() if value is not None}
        ours |= {key: _column(row, key, str, where) for key in benchmark.optional if key in given}
    return Rows(rows, settings)


def _column(row: Values, name: str, kind: Kind, where: str) -> object:
    fix = "Keep the columns and types of the Hub's dataset."
    names = (name, OTHER_NAMES.get(name))
    keys = [name] if name in row else [key for key in row if key.strip().lower() in names]
    if len(keys) != 1:
        raise UserError(f"{where} has no column `{name}`.", fix)
    value = row[keys[0]]
    if isinstance(kind, tuple):
        # Tools that save tables turn the label "1" into 1 or 1.0, and back.
        labels = {str(label): label for label in kind}
        if (
            spelled := str(int(value) if isinstance(value, bool) else value).removesuffix(".0")
        ) not in labels:
            raise UserError(f"{where}: `{name}` is not one of {', '.join(labels)}.", fix)
        return labels[spelled]
    is_texts = not isinstance(value, list) or {type(item) for item in value} == {str}
    if not (isinstance(value, kind) and is_texts):
        wanted: dict[type, str] = {str: "text", list: "a list of texts", dict: "an object"}
        raise UserError(f"{where}: `{name}` is not {wanted[kind]}.", fix)
    if isinstance(value, dict):
        return _choices(value, f"{where}: `{name}`")
    if isinstance(value, list):
        return list(map(whole_characters, value))
    return whole_characters(str(value))


def _choices(value: Values, what: str) -> Values:
    texts, labels = value.get("text"), value.get("label")
    if not (
        isinstance(texts, list)
        and isinstance(labels, list)
        and len(texts) == len(labels)
        and {type(item) for item in texts + labels} == {str}
    ):
        raise UserError(
            f"{what} does not have the lists `text` and `label`, of equal length.",
            'Write it as the Hub does: {"text": ["yes", "no"], "label": ["A", "B"]}.',
        )
    return value | {"text": list(map(whole_characters, texts))}


def _require_an_answer(row: Values, where: str) -> None:
    """lm_eval would fail on such a row without naming it, or score it as wrong."""
    fix = "Check the row against the Hub's dataset."
    if "choices" in row and row["answerKey"] not in row["choices"]["label"]:
        raise UserError(f"{where}: `answerKey` is not a label of `choices`.", fix)
    if "endings" in row and int(row["label"]) >= len(row["endings"]):
        raise UserError(f"{where}: `label` is out of range for `endings`.", fix)
    if "sentence" in row and "_" not in row["sentence"]:
        raise UserError(f"{where}: `sentence` has no _ for the options to fill.", fix)


def _from_hub(benchmark: Benchmark) -> list[Values]:
    return load_split(benchmark.hub_id, benchmark.config, benchmark.split, LOCAL_COPIES)
