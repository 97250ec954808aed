"""How a model with Proteus attached is saved.

Its text config records the schedule under the key `proteus`. With several blocks, the saved
`model_type` is ours too, so that transformers cannot load the folder as the original model.
"""

from os import PathLike
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from common.base.atomic import write_json
from common.base.files import read_json, require_format
from common.base.plugins import as_saved
from common.config.values import Values
from common.errors import UserError
from proteus.schema.pretrained import ATTACHED_FORMAT, ATTACHED_TYPE

MODULE = "modeling_proteus"
AUTO_MAP = {
    "AutoConfig": f"{MODULE}.AttachedConfig",
    "AutoModelForCausalLM": f"{MODULE}.AttachedModel",
}
SOURCE = '''\
"""This model has Proteus attached by the proteus-mone package, which must be installed."""

from proteus.pretrained.auto import AttachedConfig, AttachedModel

__all__ = ["AttachedConfig", "AttachedModel"]
'''


def recorded(config: PreTrainedConfig) -> Values:
    """Return what a config records of Proteus: its `schedule`, and a run's training `context`."""
    if (record := getattr(config.get_text_config(), "proteus", None)) is None:
        return {}
    if not isinstance(record, dict) or not isinstance(schedule := record.get("schedule"), dict):
        raise UserError("The key proteus in config.json has no schedule.", "Copy the folder again.")
    require_format("The attached schedule", record.get("format"), ATTACHED_FORMAT)
    return record | {"schedule": schedule | {"name": as_saved(schedule.get("name", "uniform"))}}


def record(config: PreTrainedConfig, **facts: object) -> None:
    config.get_text_config().proteus = {"format": ATTACHED_FORMAT} | recorded(config) | facts


def save_attached(
    model: PreTrainedModel,
    save_directory: str | PathLike[str],
    is_main_process: bool = True,
    *arguments: Any,
    **options: Any,
) -> None:
    """Take the place of an attached model's `save_pretrained`."""
    if options.get("push_to_hub"):
        raise UserError(
            "push_to_hub=True would upload this model before it is marked as attached.",
            "Call model.push_to_hub(...) instead.",
        )
    is_masked = recorded(model.config)["schedule"]["blocks"] > 1
    if is_masked:  # transformers converts older layouts by `model_type`, and so not under ours
        options["save_original_format"] = False
    type(model).save_pretrained(model, save_directory, is_main_process, *arguments, **options)
    file = Path(save_directory) / "config.json"
    if not (model.should_save_on_this_rank(is_main_process) and file.is_file()):
        return  # an adapter is saved without a config
    saved = original_keys(read_json(file))
    if is_masked:
        (file.parent / f"{MODULE}.py").write_text(SOURCE, encoding="utf-8")
        saved |= {"attached_to": saved["model_type"], "auto_map": AUTO_MAP}
        saved["model_type"] = ATTACHED_TYPE
    write_json(file, saved)


def original_keys(saved: Values) -> Values:
    """Return the keys of a `config.json` without the marks that `save_attached` adds."""
    keys = {key: value for key, value in saved.items() if key not in ("attached_to", "auto_map")}
    return keys | {"model_type": saved.get("attached_to", saved.get("model_type"))}
