"""What a run inherits from the model of `init_from`. `common.cli.inheritance` calls this."""

from pathlib import Path

from common.base.files import read_json, read_yaml
from common.config.catalog import CONFIGS, options_in
from common.config.values import Values
from common.runs import upgrade
from proteus.schema.fla import is_fla, translated
from proteus.schema.model import Model
from proteus.schema.pretrained import RECIPE, attached_keys, attached_record

# The keys that determine the weights' shapes and meaning, and so cannot change.
ARCHITECTURE = (
    "mixer",
    "pattern",
    "hidden_size",
    "num_hidden_layers",
    "num_heads",
    "head_dim",
    "value_expansion",
    "intermediate_size",
    "memory_expansion",
    "conv_size",
    "tie_word_embeddings",
)
WINDOWED = {"window", "titans_mag"}
BYTE_VOCABULARY = 257
NAMES = {"attention": "transformer", "window": "transformer"}


def kept_keys(parent: Values, ours: Values) -> Values:
    """Return the parent's keys that set how its weights are used, and that a child may change."""
    fixed = [f"model.{key}" for key in ("name", *ARCHITECTURE)]
    kept = {k: v for k, v in parent.items() if k.startswith(("model.", "schedule."))}
    kept = {key: value for key, value in kept.items() if key not in fixed}
    if parent.get("hf"):
        kept["hf"] = parent["hf"]
    context = parent["data.context"]
    followed = parent["trainer.max_steps"] if parent.get("model.periods") else context
    if kept["schedule.horizon"] == followed:  # it goes on following that key
        del kept["schedule.horizon"]
    has_window = WINDOWED & {parent["model.mixer"], *(parent.get("model.pattern") or ())}
    if has_window and not kept.get("model.attention_window") and ours["data.context"] != context:
        kept["model.attention_window"] = max(1, context // 4)
    return kept


def exported_keys(folder: Path) -> tuple[list[str], Values]:
    """Return the groups and the keys that an export records, or nothing for another folder."""
    saved = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    if attached_record(saved):
        return [RECIPE], attached_keys(folder, saved)
    if is_fla(saved):
        keys = _own_keys(folder, translated(saved, folder / "config.json"))
        return [RECIPE], keys | {"tokenizer": {"name": str(folder)}}
    if saved.get("model_type") != "proteus":
        return [], {}
    keys = _own_keys(folder, upgrade.proteus_model(saved))
    model, shipped = keys["model"], CONFIGS / "proteus"
    groups = [f"size={size}" for size in options_in(shipped, "size") if _has_size(model, size)]
    groups += [f"model={model['name']}"] * (model["name"] in options_in(shipped, "model"))
    return groups, keys


def _own_keys(folder: Path, saved: Values) -> Values:
    """Return the keys of a training for the `config.json` of one of our own models."""
    model = {key: saved.get(key, field.default) for key, field in Model.model_fields.items()}
    model |= saved.get("mixer_options") or {}
    mixer = model["mixer"]
    model["name"] = "hope" if saved.get("periods") else NAMES.get(mixer, mixer.rpartition(".")[2])
    context = saved.get("max_position_embeddings")
    base = {"name": "uniform", "blocks": 1, "horizon": context, "start": 0.0}
    is_bytes = saved.get("vocab_size") == BYTE_VOCABULARY
    keys: Values = {
        "model": model,
        "schedule": base | (saved.get("schedule") or {}),
        "tokenizer": {"name": "bytes" if is_bytes else str(folder)},
        "data.context": context,
        "data.reset_documents": saved.get("reset_documents", False),
    }
    if saved.get("periods"):  # Hope's horizon counts steps
        keys["trainer.max_steps"] = keys["schedule"]["horizon"]
    return keys


def _has_size(model: Values, size: str) -> bool:
    shape = read_yaml(CONFIGS / "proteus/size" / f"{size}.yaml")["model"]
    return all(model.get(key) == shape[key] for key in ("hidden_size", "num_hidden_layers"))
