"""The keys of a model that was pretrained elsewhere, and given as `hf=`."""

from collections.abc import Collection
from pathlib import Path, PurePath
from typing import Any, Literal

from pydantic import SerializerFunctionWrapHandler, model_serializer

from common.config.fields import Count, Fraction, Length
from common.config.key import Key
from common.config.section import Section
from common.config.values import Values
from common.errors import UserError
from proteus.schema.model import Model

ATTACHED_TYPE = "proteus_attached"  # the `model_type` of a saved model with several blocks
ATTACHED_FORMAT = 1
RECIPE = "recipe=continued"
OWN_KEYS = ("name", "mixer")


class Pretrained(Model, when="hf"):
    """The model's own `config.json` has its shape, so this section only names it."""

    @classmethod
    def own_keys(cls) -> list[Key]:
        return [key for key in super().own_keys() if key.name in OWN_KEYS]

    @model_serializer(mode="wrap")
    def _only_own_keys(self, serialize: SerializerFunctionWrapHandler) -> Values:
        return {key: value for key, value in serialize(self).items() if key in OWN_KEYS}


class Attachment(Section):
    blocks: Count | None = None
    """With `hf`, [attach Proteus](pretrained.md) with this many blocks. Null keeps the model's
    saved schedule, or leaves a model that has none unchanged."""
    horizon: Length | None = None
    """Stretch a trained model's block schedule over this many positions. Null keeps the trained
    horizon, or with `schedule.blocks` uses the model's context."""
    start: Fraction | None = None
    """With `schedule.blocks`, as in `proteus train`."""
    axis: Literal["keys", "values", "heads"] | None = None
    """With `schedule.blocks`, as in `proteus train`."""
    renormalize: bool | None = None
    """With `schedule.blocks`, as in `proteus train`."""

    def given(self) -> Values:
        return {key: value for key, value in self.to_dict().items() if value is not None}


def of_pretrained(values: Values, given: Collection[str]) -> Values:
    """Return the keys of a training with `hf`, whose model and tokenizer replace the groups'."""
    if own := [key for key in given if key.partition(".")[0] in ("model", "tokenizer")]:
        raise UserError(
            f"{min(own)}= has no effect with hf=, which brings its own model and tokenizer.",
            "Leave it out.",
        )
    if {"hf", "init_from"} <= set(given) and values.get("init_from"):
        raise UserError("A run starts from one model.", "Give either hf= or init_from=.")
    name = values["hf"]
    model = {"name": _short_name(str(name)), "mixer": "hf"}
    return values | {"model": model, "tokenizer": {"name": name}}


def attached_record(saved: Values) -> Values:
    """Return what a `config.json` records of an attached schedule, or nothing."""
    text: Any = saved.get("text_config") or saved
    record = text.get("proteus") if isinstance(text, dict) else None
    return record if isinstance(record, dict) else {}


def attached_keys(folder: Path, saved: Values) -> Values:
    """Return the keys of a training that starts from a saved model with Proteus attached."""
    record = attached_record(saved)
    schedule = {"name": "uniform", "blocks": 1, "horizon": 1} | (record.get("schedule") or {})
    return of_pretrained({"hf": str(folder)}, given=()) | {
        "schedule": schedule,
        "data.context": record.get("context") or schedule["horizon"],
        "data.reset_documents": saved.get("reset_documents", False),
    }


def _short_name(name: str) -> str:
    """A run's weights lie in its model/, which would name nothing."""
    parts = [part for part in PurePath(name).parts if part not in ("model", "..", "/")]
    return parts[-1] if parts else "hf"
