"""What a caption says of the training: its model, its size, its corpus and its tokenizer."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import PurePath

from common.config.data import Data, FineWeb, Mix, NiahFwe
from common.report.exhibit import distinct
from common.report.runs import Run

# Descriptions of the sources that have no path, by their short name.
CORPORA = {
    "stdlib": "the source of Python's standard library",
    "recall": "generated associative-recall tasks",
    "interference": "generated interference tasks",
    "mqar": "generated associative-recall tasks",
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


def describe_scale(runs: list[Run], names: Mapping[str, str]) -> str:
    """Return what was really trained, and on what. `names` has the words for models and methods."""
    trained = [run for run in runs if run.record and run.metrics]
    settings = (row.get("settings", {}) for run in runs if not run.record for row in run.rows)
    models = [_model(run, names) for run in trained]
    models += [f"{model_name(own['hf'])}, not trained here" for own in settings if own.get("hf")]
    models = distinct(filter(None, models))
    heading = "Models" if len(models) > 1 else "Model"
    named = f"{heading}: {'; '.join(models)}." if models else ""
    return f"{named} {_training(trained) if trained else ''}".strip()


def _model(run: Run, names: Mapping[str, str]) -> str:
    if run.backbone:
        method = run.keys.get("method.name", "adapters")
        backbone = "the tiny backbone" if run.backbone == "tiny" else model_name(run.backbone)
        return f"{names.get(method, method)} on {backbone}, which is frozen"
    if pretrained := run.keys.get("hf"):
        return model_name(pretrained)
    name = run.keys.get("model.name", "")
    return names.get(name, name)


def _training(runs: list[Run]) -> str:
    parameters = _span([run.record.get("parameters", 0) for run in runs])
    tokens = _span([run.metrics[-1].get("tokens", 0) for run in runs])
    contexts = [run.context or 0 for run in runs]
    context = " to ".join(distinct([f"{min(contexts):,}", f"{max(contexts):,}"]))
    counted = ", counting the backbone's," if any(run.backbone for run in runs) else ""
    sentences = [
        f"Our models have {parameters} parameters{counted} and were trained on {tokens} tokens at "
        f"a context length of {context}."
    ]
    for heading, name_of in (("Corpus", corpus), ("Tokenizer", tokenizer)):
        if names := distinct(filter(None, map(name_of, runs))):
            sentences.append(f"{heading}: {'; '.join(names)}.")
    if have_changed_files(runs):
        sentences.append("The data files changed between these runs.")
    return " ".join(sentences)


def corpus(run: Run) -> str:
    return _describe(run.data) if run.data else ""


def _describe(data: Data) -> str:
    if isinstance(data, FineWeb):
        return f"FineWeb ({data.subset or 'sample-100BT'})"
    if isinstance(data, NiahFwe):
        return f"generated tasks ({', '.join(distinct(data.tasks))})"
    if isinstance(data, Mix):
        parts = [_describe(data.part(keys)) for keys in (data.sources or {}).values()]
        return " + ".join([*map(_last_part, data.paths), *parts])
    if path := getattr(data, "path", None):  # a user's own source may have one too
        return _last_part(str(path))
    return CORPORA.get(data.target, data.target.rpartition(".")[2])


def tokenizer(run: Run) -> str:
    if name := run.keys.get("tokenizer.name"):
        if name == "bpe" and (size := run.keys.get("tokenizer.vocab_size")):
            return f"BPE of {size:,} tokens, trained on the corpus"
        return "byte-level" if name == "bytes" else model_name(name)
    return f"same as the backbone ({model_name(run.backbone)})" if run.backbone else ""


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
        for run in runs:  # the hash of all the data also depends on how much of it a run reads
            amount = [run.keys.get(f"data.{key}") for key in OF_THE_TRAINING]
            amount.append(run.keys.get("trainer.max_steps"))
            fingerprints[str(amount)].add(run.record.get("data_fingerprint"))
    return all(len(found - {None}) <= 1 for found in fingerprints.values())


def short(number: float, units: str = "KMBT") -> str:
    power = min(len(units), (len(str(int(number))) - 1) // 3) if number >= 10_000 else 0
    return f"{float(f'{number / 1000**power:.3g}'):g}{units[power - 1]}" if power else f"{number:g}"


def _span(numbers: list[int]) -> str:
    return " to ".join(distinct(map(short, (min(numbers), max(numbers)))))


def model_name(name: str) -> str:
    """A Hub id stays whole, and a run's model/ is named after the run."""
    is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)
    return name if is_hub_id else _last_part(name.removesuffix("/model"))


def _last_part(path: str) -> str:
    """A caption goes into a paper, where the folders above a corpus have no place."""
    parts = [part for part in PurePath(path).parts if not re.search(r"[*?]", part)]
    return parts[-1] if parts else path
