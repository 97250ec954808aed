"""What a caption says of the training: its size, its corpus and its tokenizer."""

import json
import re
from collections.abc import Sequence
from pathlib import PurePath

from common.report.exhibit import distinct
from common.report.runs import Run
from common.report.words import value_words

# Descriptions of the sources that have no path, by class name.
CORPORA = {
    "Stdlib": "the source of Python's standard library",
    "Recall": "generated associative-recall tasks",
    "Interference": "generated interference tasks",
    "Mqar": "generated associative-recall tasks",
    "NiahFwe": "generated needle and frequent-word tasks",
}
# With any of these changed, a loss is of other text or per another kind of token.
TEXT_KEYS = (
    *("data._target_", "data.path", "data.paths", "data.subset", "data.validation_path"),
    *("data.column", "data.tasks", "tokenizer.name", "tokenizer.vocab_size", "backbone.name"),
)


def describe_scale(runs: list[Run]) -> str:
    """Return the size of what was really trained, and on what."""
    if not (runs := [run for run in runs if run.record and run.metrics]):
        return ""
    parameters = _span([run.record.get("parameters", 0) for run in runs])
    tokens = _span([run.metrics[-1].get("tokens", 0) for run in runs])
    context = " to ".join(distinct(f"{f(_contexts(runs)):,}" for f in (min, max)))
    sentences = [
        f"Our models have {parameters} parameters and were trained on {tokens} tokens at a "
        f"context length of {context}."
    ]
    for heading, name_of in (("Corpus", corpus), ("Tokenizer", tokenizer)):
        if names := distinct(filter(None, map(name_of, runs))):
            sentences.append(f"{heading}: {'; '.join(names)}.")
    return " ".join(sentences)


def corpus(run: Run, section: str = "data") -> str:
    target, subset, one, several = (
        run.keys.get(f"{section}.{key}") for key in ("_target_", "subset", "path", "paths")
    )
    source = str(target or "").rpartition(".")[2]
    if source == "FineWeb":
        return f"FineWeb ({subset or 'sample-100BT'})"
    if source == "NiahFwe" and (tasks := run.keys.get(f"{section}.tasks")):
        return f"generated tasks ({', '.join(distinct(map(value_words, json.loads(str(tasks)))))})"
    paths = json.loads(str(several)) if str(several).startswith("[") else [several or one]
    names = [] if source in CORPORA else [_last_part(str(path)) for path in paths if path]
    parts = (re.fullmatch(rf"({section}\.sources\.[^.]+)\._target_", key) for key in run.keys)
    names += [corpus(run, part[1]) for part in parts if part]
    return " + ".join(names) or CORPORA.get(source, source)


def tokenizer(run: Run) -> str:
    if name := run.keys.get("tokenizer.name"):
        if name == "bpe" and (size := run.keys.get("tokenizer.vocab_size")):
            return f"BPE of {size:,} tokens, trained on the corpus"
        return "byte-level" if name == "bytes" else _model_name(name)
    backbone = run.keys.get("backbone.name")
    return f"same as the backbone ({_model_name(backbone)})" if backbone else ""


def share_their_text(runs: Sequence[Run]) -> bool:
    """Return whether the runs' losses per token can be compared."""
    return len({tuple(run.keys.get(key) for key in TEXT_KEYS) for run in runs}) <= 1


def short(number: float, units: str = "KMBT") -> str:
    power = min(len(units), (len(str(int(number))) - 1) // 3) if number >= 10_000 else 0
    return f"{float(f'{number / 1000**power:.3g}'):g}{units[power - 1]}" if power else f"{number:g}"


def _contexts(runs: list[Run]) -> list[int]:
    return [run.keys.get("data.context", 0) for run in runs]


def _span(numbers: list[int]) -> str:
    return " to ".join(distinct(map(short, (min(numbers), max(numbers)))))


def _model_name(name: str) -> str:
    """A Hub id stays whole."""
    return name if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) else _last_part(name)


def _last_part(path: str) -> str:
    """A caption goes into a paper, where the folders above a corpus have no place."""
    parts = [part for part in PurePath(path).parts if not re.search(r"[*?]", part)]
    return parts[-1] if parts else path
