"""The keys of `proteus eval`."""

from pathlib import Path
from typing import Self

from pydantic import model_validator

from common.config import evaluation
from common.config.data import OtherText, RulerKeys
from common.config.fields import Location
from common.errors import UserError
from proteus.schema.pretrained import Attachment


class EvalData(RulerKeys, OtherText):
    pass


class EvalConfig(evaluation.EvalConfig):
    yaml_file = "proteus/eval.yaml"

    hf: Location | None = None
    """A Hugging Face model to score instead of `run`, as a Hub id or folder. It requires `out`."""
    chat: bool | None = None
    """Use the tokenizer's chat template, if it has one. Null uses it with `hf`, and for a run that
    was trained with it."""
    schedule: Attachment
    data: EvalData

    @staticmethod
    def is_model(folder: Path) -> bool:
        config = folder / "config.json"
        return config.is_file() and b'"proteus"' in config.read_bytes()  # even if it is damaged

    @model_validator(mode="after")
    def _names_one_model(self) -> Self:
        if (self.run is None) == (self.hf is None):
            raise UserError("Name one model.", "Add run=<a run or an export>, or hf=<a Hub id>.")
        if self.hf is not None and self.out is None:
            cause = "A model given with hf= has no folder for its results."
            raise UserError(cause, "Add out=runs/b.")
        if keys := self.schedule.given().keys() - {"horizon"}:
            if self.hf is None:
                raise UserError(
                    f"schedule.{min(keys)} attaches Proteus to a model given with hf=.",
                    "Leave it out: a run is scored with the schedule that it was trained with.",
                )
            if "blocks" not in keys:
                raise UserError(f"schedule.{min(keys)} needs blocks.", "Add schedule.blocks=16.")
        return self
