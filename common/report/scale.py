"""What a caption says of the training: its size, its corpus and its tokenizer."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath

from common.report.exhibit import distinct
from common.report.runs import Run

# Descriptions of the sources that have no path, by class name.
CORPORA = {
    "Stdlib": "the source of Python's standard library",
    "Recall": "generated associative-recall tasks",
    "Interference": "generated interference tasks",
    "Mqar": "generated associative-recall tasks",
    "NiahFwe": "generated needle and frequent-word tasks",
}
# With any other key of these sections changed, a loss is of other text or of other tokens.
TEXT_SECTIONS = ("data.", "tokenizer.", "backbone.name")
OF_THE_TRAINING = (
    "batch_size",
    "cache_dir",
    "decoys",
    "easy_context",
    "easy_samples",
    "train_rows",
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
    if have_changed_files(runs):
        sentences.append("The data files changed between these runs.")
    return " ".join(sentences)


def corpus(run: Run, section: str = "data") -> str:
    target, subset, one, several = (
        run.keys.get(f"{section}.{key}") for key in ("_target_", "subset", "path", "paths")
    )
    source = str(target or "").rpartition(".")[2]
    if source == "FineWeb":
        return f"FineWeb ({subset or 'sample-100BT'})"
    if source == "NiahFwe" and (tasks := run.keys.get(f"{section}.tasks")):
        return f"generated tasks ({', '.join(distinct(json.loads(str(tasks))))})"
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
    return len(set(map(_text_keys, runs))) <= 1 and _read_the_same_files(runs)


def have_changed_files(runs: Sequence[Run]) -> bool:
    """Return whether runs with the same keys for their text have found different files there."""
    alike = defaultdict(list)
    for run in runs:
        alike[_text_keys(run)].append(run)
    return not all(map(_read_the_same_files, alike.values()))


def _text_keys(run: Run) -> frozenset[tuple[str, object]]:
    keys = {k: v for k, v in run.keys.items() if k.startswith(TEXT_SECTIONS) and v is not None}
    return frozenset((k, v) for k, v in keys.items() if k.rpartition(".")[2] not in OF_THE_TRAINING)


def _read_the_same_files(runs: Sequence[Run]) -> bool:
    fingerprints = defaultdict(set)
    for run in runs:
        fingerprints["validation"].add(run.record.get("validation_fingerprint"))
    if None in fingerprints["validation"]:
        for run in runs:  # Older runs hash all their data, which depends on how much they read.
            amount = [run.keys.get(f"data.{key}") for key in OF_THE_TRAINING]
            amount.append(run.keys.get("trainer.max_steps"))
            fingerprints[str(amount)].add(run.record.get("data_fingerprint"))
    return all(len(found - {None}) <= 1 for found in fingerprints.values())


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
