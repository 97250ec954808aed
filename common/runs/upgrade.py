"""Bringing what an earlier release stored up to date. No other code knows of those releases.

Each kind of stored file has one function here, which its loader calls before it validates:

    config.yaml      config()          config.json             proteus_model()
    run.json         record()          mone.json               mone_model()
    results.jsonl    result()          tokenizer_config.json   tokenizer_config()
    reproduce.json   reproduction()

They return new values, and leave current ones as they are. The `hashed_*` functions go the other
way: they spell today's values as a stored hash did, so that caches and results are still found.

To rename, move, add or remove a key, add a line to a table below and raise `CONFIG_FORMAT`.
"""

import copy
import re
from collections.abc import Iterator, Mapping
from typing import Any

from common.base.files import require_format
from common.base.versions import __version__
from common.errors import UserError

Values = dict[str, Any]

# Written into config.yaml. A file without it has format 1.
CONFIG_FORMAT = 2

# Built-in classes and functions, as `_target_` or `source` named them: their names now.
NAMES: dict[str, str] = {
    "torch.optim.AdamW": "adamw",
    "common.data.local.Stdlib": "stdlib",
    "common.data.local.Local": "local",
    "common.data.fineweb.FineWeb": "fineweb",
    "common.data.recall.Recall": "recall",
    "common.data.interference.Interference": "interference",
    "common.data.mqar.Mqar": "mqar",
    "common.data.niah_fwe.NiahFwe": "niah_fwe",
    "common.tasks.niah_fwe.NiahFwe": "niah_fwe",
    "common.tasks.qa.Qa": "qa",
    "common.tasks.quotes.Quotes": "quotes",
    "common.tasks.mix.Mix": "mix",
    "common.eval.method.InContext": "icl",
    "common.eval.method.Echo": "echo",
    "common.eval.retrieval.Retrieval": "rag",
    "mone.methods.InContext": "icl",
    "mone.methods.Echo": "echo",
    "mone.methods.Retrieval": "rag",
    "mone.methods.FromMemory": "mone",
    "mone.methods.Adapted": "lora",
    "mone.pretraining.PretrainingData": "mone.tiny.pretraining.PretrainingData",
}

# `model.mixer` in format 1: its names now.
MIXERS = {"titans": "titans_v1", "stable_titans": "titans"}

# In format 1, these sizes gave the number of heads. They now give a head's width.
SIZES_BY_HEAD_DIM = ("125m", "340m", "760m", "1.3b")

# Renamed or moved keys: their places now.
MOVED = {
    "memory.init": "init.name",
    "memory.calibration_samples": "init.samples",
    "memory.start_rate": "init.rate",
    "memory.start_momentum": "init.momentum",
    "memory.start_gate": "init.gate",
    "memory.lookback": "calibration.lookback",
    "memory.early_exit": "calibration.early_exit",
    "memory.copy_suppression": "calibration.copy_suppression",
    "memory.silence_filler": "calibration.silence_filler",
    "memory.addressing": "loss.addressing",
    "memory.sparsity": "loss.sparsity",
    "memory.sparsity_after": "loss.sparsity_after",
    "distillation": "loss.distillation",
}

# Renamed targets and keys of `reproduce`, and overrides whose meaning has moved to another.
STUDY_NAMES = {
    "readings": "layouts",
    "readings_models": "layouts_models",
    "study_reading": "study_layout",
}
OVERRIDES = {"backbone=tiny": "recipe=tiny"}
# A study's keys that got this recipe without naming it, if they had `size=tiny`.
IMPLIED_RECIPES = {"capacity": "recipe=mqar", "interference": "recipe=interference"}

# A config that has the first key, but lacks one of the others, was trained with this value of it.
MISSING: dict[str, Values] = {
    "optimizer": {
        "dry_run": False,
        "init_from": None,
        "resume_from": None,
        "optimizer.schedule": "cosine",
        "optimizer.warmup_steps": None,
        "optimizer.decay": 0.2,
        "trainer.gradient_norm_limit": None,
    },
    "model.mixer": {
        "model.pattern": None,
        "model.attention_window": None,
        "model.head_dim": None,
        "model.value_expansion": 1,
        "model.conv_size": 4,
        "model.memory_expansion": 1,
        "model.write": True,
        "model.periods": None,
        "model.decay_locked": False,
        "model.restart_bias_correction": True,
        "model.mask_forward": False,
        "model.rms_norm_eps": 1e-6,
        "model.use_cache": None,
        "model.output_hidden_states": False,
        "model.return_dict": True,
        "schedule.axis": "keys",
        "schedule.renormalize": False,
        "tokenizer.vocab_size": None,
    },
    "data.cache_dir": {"data.reset_documents": False},
    "data.fwe_pool": {"data.decoys": 0.0},
    "adapter_lr_share": {"same_final_lr": False, "distillation": 0.0, "separate_questions": False},
    "backbone.steps": {"backbone.circuit": True, "backbone.pairs": False},
    "memory": {
        "memory.kind": "paper",
        "memory.overlap": 0,
        "memory.key_lags": None,
        "memory.blocks": 1,
        "memory.horizon": None,
        "memory.token_gate": False,
        "memory.rope": False,
        "memory.own_adapters": False,
        "memory.adapted_layers": None,
        "memory.token_values": False,
        "memory.earlier_entries": True,
        "memory.init": "random",
        "memory.calibration_samples": 256,
        "memory.lookback": False,
        "memory.addressing": 0.0,
        "memory.silence_filler": True,
        "memory.copy_suppression": False,
        "memory.early_exit": False,
    },
}

# Keys that are gone, with the value at which they did nothing. A run that had another value still
# opens, but cannot be trained further.
RETIRED: Values = {"memory.standardize": False}

# The fields of `common.data.rules.DataRules` in which each earlier data version differs.
_DATA_2 = dict.fromkeys(
    ("one_split", "filters_held_out", "samples_whole_text", "any_script", "lazy_draws"), False
)
_DATA_1 = dict.fromkeys(("careful_listing", "corrects_share", "shuffles_in_windows"), False)
DATA_RULES: dict[int, Values] = {2: _DATA_2, 1: _DATA_2 | _DATA_1 | {"prompt_format": 1}}


def config(stored: Values) -> Values:
    """Upgrade a run's config, or some of its sections. The result has no `format`."""
    values = copy.deepcopy(stored)
    version = values.pop("format", 1)
    require_format("A config", version, CONFIG_FORMAT)
    if version == CONFIG_FORMAT:
        return values
    implied = {
        k: v for sign, keys in MISSING.items() if _has(stored, sign) for k, v in keys.items()
    }
    for key, value in implied.items():
        if not (_has(values, key) or _has(values, dotted_key(key))):
            _put(values, key, value)
    for old, new in MOVED.items():
        if _has(values, old):
            _put(values, new, _pop(values, old))
    for key in RETIRED:
        if _has(values, key):
            _pop(values, key)
    for section in _sections(values):
        if "_target_" in section:
            section["_target_"] = NAMES.get(str(section["_target_"]), section["_target_"])
        # Also in a mixture's part. A user's own source keeps its keys.
        if "room" in section and "fwe_pool" in section:
            section["max_new_tokens"] = section.pop("room")
    if isinstance(model := values.get("model"), dict):
        _rename_mixers(model)
        if values.get("size") in SIZES_BY_HEAD_DIM:
            _give_head_dim(model)
    return values


def retired_keys(stored: Values) -> Values:
    """Return the keys that are gone, and that had an effect in this config."""
    used = {key: _get(stored, key) for key in RETIRED if _has(stored, key)}
    return {key: value for key, value in used.items() if value != RETIRED[key]}


def require_trainable(stored: Values, where: object) -> None:
    """Refuse to resume, branch or repeat a run whose config used a key that is gone."""
    for key, value in retired_keys(stored).items():
        raise UserError(
            f"{where} was trained with {key}={value}, which no longer exists.",
            "Give the run, or one of its checkpoints, as init_from= of a new one.",
        )


def dotted_key(stored: str) -> str:
    """Upgrade a dotted key."""
    section, _, leaf = stored.partition(".")
    if section == "proteus" and leaf in STUDY_NAMES:
        return f"proteus.{STUDY_NAMES[leaf]}"
    return re.sub(r"^(data\..*)\broom$", r"\1max_new_tokens", MOVED.get(stored, stored))


def is_earlier(record: Values) -> bool:
    """Return whether an earlier release began the run of a `run.json`."""
    version = record.get("versions", {}).get("proteus-mone")
    return "defaults" in record or version not in (None, __version__)


def record(stored: Values) -> Values:
    """Upgrade a `run.json`."""
    return {"data_version": 1} | stored


def proteus_model(stored: Values) -> Values:
    """Upgrade a Proteus model's `config.json`."""
    values = dict(stored)
    if values.get("format") == 1:
        values = {"mixer": "titans"} | values | {"format": 2}
        _rename_mixers(values)
    return values


def hashed_model(config: Values) -> Values:
    """Return any model's `config.json` as the `identity` of stored results spells it."""
    if config.get("model_type") != "proteus":
        return config
    config = {key: value for key, value in config.items() if value or key != "reset_documents"}
    spelled = {now: stored for stored, now in MIXERS.items()}
    return config | {"format": 1, "mixer": spelled.get(config["mixer"], config["mixer"])}


def hashed_memory(memory: Values) -> Values:
    """Return the `memory` keys as the names of cached activations spell them."""
    return {key: value for key, value in memory.items() if (key, value) != ("kind", "paper")}


def mone_model(stored: Values) -> Values:
    """Upgrade a `mone.json`, or a checkpoint's description.

    Its `fingerprint` hashes `memory` as it was stored. So check that first, and keep it.
    """
    source = stored.get("source", "common.data.niah_fwe.NiahFwe")
    keys = config({"memory": stored["memory"], "data": stored["data"] | {"_target_": source}})
    source = keys["data"].pop("_target_")
    return stored | {"source": source, "memory": keys["memory"], "data": keys["data"]}


def mone_card(stored: str) -> str:
    """Upgrade the table of scores in a MoNe export's README.md."""
    return stored.replace(" (rows ", " (test set ")


def hashed_pretraining(config: Values) -> Values:
    """Return a tiny backbone's training config as the name of its cache folder spells it."""
    values = copy.deepcopy(config)
    for key, idle in (MISSING["backbone.steps"] | MISSING["data.fwe_pool"]).items():
        if _get(values, key) == idle:
            _pop(values, key)
    values["data"]["room"] = values["data"].pop("max_new_tokens")
    values["data"]["_target_"] = "mone.pretraining.PretrainingData"
    values["optimizer"]["_target_"] = "torch.optim.AdamW"
    return values


def tokenizer_config(stored: Values) -> Values:
    """Upgrade a `tokenizer_config.json`."""
    return {"prompt_format": 1} | stored


def result(stored: Values) -> Values:
    """Upgrade a row of `results.jsonl`."""
    settings = dict(stored.get("settings") or {})
    if "scoring" in settings:
        return stored
    task, method = str(stored.get("task")), str(stored.get("method"))
    if "room" in (changed := settings.get("not_ruler", {})):
        renamed = {"max_new_tokens" if key == "room" else key: v for key, v in changed.items()}
        settings["not_ruler"] = dict(sorted(renamed.items()))
    if "memory" in settings:  # of `mone cost`
        sections = config({key: settings[key] for key in ("backbone", "memory")})
        settings |= {key: sections[key] for key in ("backbone", "memory")}
    # Each fix had a name, and a row that lacks one which it needed is wrong.
    needed = {
        "byte_counts": task in ("perplexity", "position"),
        "chat_tokens": settings.get("chat") and "hf" in settings,
        "prefix_linear_attention": task in ("swde", "squad_completion", "fda") and stored["length"],
        "chunks": method.startswith("rag"),
        "any_script": task in ("qa_sentence", "qa_paragraph", "qa_document", "quotes"),
    }
    lacking = needed.keys() - settings.pop("corrections", "").split("+")
    settings["scoring"] = 0 if "identity" not in settings and any(map(needed.get, lacking)) else 1
    is_plain = task in ("perplexity", "position") and method == "icl"
    return stored | {"settings": settings} | ({"method": "lm"} if is_plain else {})


def reproduction(stored: Values) -> Values:
    """Upgrade a `reproduce.json`: its targets, their scale's keys, and the overrides in both."""
    targets = {
        STUDY_NAMES.get(target, target): entry if "release" in entry else _target(entry)
        for target, entry in stored["targets"].items()
    }
    return stored | {"targets": targets}


def _target(entry: Values) -> Values:
    settings = {STUDY_NAMES.get(k, k): _overrides(v) for k, v in entry["settings"].items()}
    for study, recipe in IMPLIED_RECIPES.items():
        if isinstance(keys := settings.get(study), list) and "size=tiny" in keys:
            keys.insert(keys.index("size=tiny") + 1, recipe)
    overrides = _overrides(entry["overrides"])
    return entry | {"release": None, "settings": settings, "overrides": overrides}


def _overrides(stored: object) -> object:
    """Upgrade each `key=value` in a list, and leave anything else as it is."""
    if isinstance(stored, list):
        return [_overrides(item) for item in stored]
    if isinstance(stored, str) and "=" in stored:
        old, _, value = OVERRIDES.get(stored, stored).partition("=")
        return f"{dotted_key(old)}={value}"
    return stored


def _rename_mixers(model: Values) -> None:
    if isinstance(model.get("mixer"), str):
        model["mixer"] = MIXERS.get(model["mixer"], model["mixer"])
    if isinstance(model.get("pattern"), list):  # where `titans` has always been the stable form
        model["pattern"] = ["titans" if x == "stable_titans" else x for x in model["pattern"]]


def _give_head_dim(model: Values) -> None:
    """Describe the same heads by their width, so that the run's own command still matches it."""
    width, heads = model.get("hidden_size"), model.get("num_heads")
    is_whole = isinstance(width, int) and isinstance(heads, int) and heads and width % heads == 0
    if is_whole and model.get("head_dim") is None:
        model |= {"num_heads": None, "head_dim": model["hidden_size"] // model["num_heads"]}


def _sections(values: Values) -> Iterator[Values]:
    yield values
    for value in values.values():
        if isinstance(value, dict):
            yield from _sections(value)


def _has(values: object, key: str) -> bool:
    first, _, rest = key.partition(".")
    return (
        isinstance(values, Mapping) and first in values and (not rest or _has(values[first], rest))
    )


def _get(values: Values, key: str) -> object:
    first, _, rest = key.partition(".")
    return _get(values[first], rest) if rest else values[first]


def _pop(values: Values, key: str) -> object:
    first, _, rest = key.partition(".")
    return _pop(values[first], rest) if rest else values.pop(first)


def _put(values: Values, key: str, value: object) -> None:
    first, _, rest = key.partition(".")
    if not rest:
        values[first] = value
    elif isinstance(section := values.setdefault(first, {}), dict):
        _put(section, rest, value)
