"""`mone export`: the trained parts with a model card, in a folder that `mone.load` opens."""

import shutil
from pathlib import Path

from safetensors.torch import save_file

from common.base.atomic import new_folder, write_json
from common.base.markdown import escaped, table_lines, table_rows
from common.base.terminal import quantity
from common.config.data import Data, Mix, NiahFwe, Qa, Quotes, RulerSettings
from common.config.values import Values
from common.config.verbs import ExportConfig
from common.runs import upgrade
from common.runs.cards import earlier_trainings, header_of, read_card, run_of, write_card
from common.runs.folder import run_of_checkpoint
from common.runs.results import Results, Row
from common.tasks.haystack import HAYSTACKS
from mone.model.loading import DESCRIPTION, WEIGHTS, load, open_parts, own_backbone
from mone.model.reader import Reader
from mone.schema.model import TINY

MODEL_FILES = (
    WEIGHTS,
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
)
CARD = """\
# MoNe on {backbone}

The trained parts of a [MoNe](https://arxiv.org/abs/2608.17616) memory: {parameters:,} parameters on
{layers} of a frozen backbone, with segments of {segment} tokens. {where}

Install the proteus-mone package from its repository, and then:

```python
import mone

reader = mone.load("path/to/this/folder")
memory = reader.write(text)
print(reader.ask(memory, question))
```

{training}
"""
BASELINE_CARD = """\
# LoRA on {backbone}

MoNe's in-context baseline: {parameters:,} parameters of adapters on {layers}. It has no
memory. {where}

{training}

With the proteus-mone package, `mone eval run=path/to/this/folder method=lora` scores it.
"""
COLUMNS = ["Task", "Tokens", "Method", "Score", "Examples"]
COUNTS = {
    "cut": "cut",
    "skipped": "skipped",
    "overflowed": "overflowed",
    "encoder_cut": "cut by the encoder",
}
TEST_SET = " (test set "
RULER_NOTE = """\
A score is RULER's match, unless the task names another metric. The tasks may be easier than
RULER's: see `data` in `mone.json`. Parentheses give the settings in which an evaluation differed
from the training.
"""
QA_NOTE = """\
A test set is named by a hash of its data. Compare only scores on the same test set.
"""
TRAINED_ON = {
    Qa: "questions whose answers are passages of their contexts",
    Quotes: "completing quotations from plain text",
    Mix: "a mixture of tasks",
}


def command(config: ExportConfig) -> None:
    print(export(config.run, config.out))


def export(run: str | Path, out: str | Path) -> Path:
    """Write the trained parts of `run` to the new or empty folder `out`, and return its path."""
    parts, is_checkpoint = open_parts(run), bool(run_of_checkpoint(run))
    source = parts.folder
    if trained_in := run_of(source):
        parts.stored.setdefault("source", trained_in.training().data.target)
    saved = parts.saved
    header = {"tags": ["mone"]} | header_of(Path(run).expanduser() if is_checkpoint else source)
    rows = _scores(Path(run).expanduser().with_suffix("") if is_checkpoint else source, saved)
    with new_folder(out, last=DESCRIPTION) as folder:  # which refuses `out` before the loading
        card = _model_card(load(run), saved, header) + (_score_table(rows) if rows else "")
        if is_checkpoint:
            parts.tokenizer.save(folder)
            save_file(parts.tensors, folder / WEIGHTS)
        else:
            _copy_model(source, folder)
        if saved["backbone"] == TINY:
            _copy_model(own_backbone(source), folder / "backbone")
        write_json(folder / DESCRIPTION, parts.stored)  # which its memory files still fit
        write_card(folder, header, card, source)
    return Path(out)


def _copy_model(source: Path, target: Path) -> None:
    """Copy the model's own files alone: its folder may also hold results on private data.

    Permissions are not copied, as the source may be read-only.
    """
    target.mkdir()
    for name in MODEL_FILES:
        if (source / name).is_file():
            shutil.copyfile(source / name, target / name)


def _model_card(reader: Reader, saved: Values, header: Values) -> str:
    model, is_tiny = reader.model, reader.backbone == TINY
    training = _training(saved, is_first=not earlier_trainings(header))
    if earlier := earlier_trainings(header):
        training += f" It started from weights with this earlier training: {earlier}."
    return (CARD if model.memories else BASELINE_CARD).format(
        training=training,
        backbone=escaped(Path(reader.backbone).name),
        parameters=sum(tensor.numel() for tensor in model.trained_tensors().values()),
        layers=quantity(len(model.layers), "layer"),
        segment=model.settings.segment,
        where="The backbone is in `backbone/`." if is_tiny else "`mone.json` names the backbone.",
    )


def _training(saved: Values, is_first: bool) -> str:
    data, source = saved["data"], saved["source"]
    if (kind := Data.kind_named(source)) in TRAINED_ON:
        return f"It was trained on {TRAINED_ON[kind]}. `data` in `mone.json` has the settings."
    if kind is not NiahFwe:
        return f"It was trained on custom data, from {escaped(str(source))}."
    tasks = escaped(", ".join(dict.fromkeys(data["tasks"])))
    is_own = data["haystack"] not in (*HAYSTACKS, None)
    prose = " Any needles were hidden in a custom corpus." if is_own else ""
    alone = ", and on no other kind of question" if is_first else ""
    return f"It was trained on generated tasks ({tasks}){alone}.{prose}"


def _scores(source: Path, saved: Values) -> list[list[str]]:
    """Return this model's newest score in each setting, with those on its earlier card."""
    cells = [
        [row[0], "".join(row[1:-3]), *row[-3:]]  # a card may have no Tokens column
        for row in table_rows(upgrade.mone_card(read_card(source)))
        if len(row) in (4, 5) and row[-1].isdecimal()
    ]
    run = run_of(source)
    for row in [*Results(source).rows(), *(Results(run.path).rows() if run else ())]:
        if row["settings"].get("model") != saved["fingerprint"]:
            continue
        rest = [
            str(row["length"] or ""),
            escaped(row["method"]),
            f"{row['value']:.2f}",
            str(row["n"]),
        ]
        flags = "".join(f" ({flag})" for flag in _flags(row))
        if row["metric"] == "match":
            cells.append([escaped(_task(row, saved["data"]) + flags), *rest])
        elif row["metric"] in ("exact_match", "f1"):
            data = row["settings"].get("data", "")[:8]
            task = f"{row['task']}, {row['metric']}{TEST_SET}{data}){flags}"
            cells.append([escaped(task), *rest])
    return list({tuple(row[:3]): row for row in cells}.values())


def _flags(row: Row) -> list[str]:
    """Return what a reader of the score must know besides its settings."""
    counts = [f"{row[key]} {words}" for key, words in COUNTS.items() if row.get(key)]
    return ["a generated stand-in"] * bool(row["settings"].get("stand_in")) + counts


def _score_table(rows: list[list[str]]) -> str:
    """Return the table without its empty columns, and the notes that apply to its rows."""
    columns = [column for column in zip(COLUMNS, *rows, strict=True) if any(column[1:])]
    header, *body = map(list, zip(*columns, strict=True))
    notes = dict.fromkeys(QA_NOTE if TEST_SET in row[0] else RULER_NOTE for row in rows)
    rule = "|---" * len(header) + "|"
    return "\n".join(["", table_lines([header]), rule, table_lines(body), "", *notes])


def _task(row: Row, trained: Values) -> str:
    """Return the task, with the settings in which its evaluation differed from the training."""
    changes = []
    for name, usual in RulerSettings.parse({}).to_dict().items():
        value = row["settings"].get("not_ruler", {}).get(name, usual)
        if value != trained.get(name, usual):
            if name == "haystack" and value not in HAYSTACKS:
                value = f"corpus {row['settings'].get('data', '')[:8]}".strip()
            changes.append(f"{name}={value}")
    if seed := row["settings"].get("seed"):
        changes.append(f"seed={seed}")
    return f"{row['task']} ({', '.join(changes)})" if changes else str(row["task"])
