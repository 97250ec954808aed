"""A command with `init_from` or `resume_from` takes the keys that it leaves out from its parent."""

import copy
import os
import pkgutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Protocol

from omegaconf import OmegaConf

from common.config.command import CommandConfig
from common.config.stored import flatten
from common.config.training import Devices
from common.config.values import Values, assign, dotted
from common.errors import UserError
from common.runs.folder import RunFolder, run_of_checkpoint

RECIPES = ("size", "recipe", "backbone", "tuned")  # each of these groups sets many keys
OF_THE_LAUNCH = ("out", "dry_run", "init_from", "resume_from", "logger")
# When a group replaces a section, these keep the parent's values unless the option sets them.
SIZES = (
    *(f"data.{key}" for key in ("context", "batch_size", "micro_batch_size", "validation_samples")),
    *(f"model.{key}" for key in ("hidden_size", "num_hidden_layers", "num_heads")),
    *("model.intermediate_size", "model.tie_word_embeddings", "schedule.blocks"),
    "model.value_expansion",
)


class ParentRules(Protocol):
    """What each program's `schema.parents` module says about its models."""

    def kept_keys(self, parent: Values, ours: Values) -> Values:
        """Return the parent's keys that set how its weights are used. All keys are dotted."""

    def exported_keys(self, folder: Path) -> tuple[list[str], Values]:
        """Return the group overrides and the dotted keys or sections that an export records."""


def rules_of(schema: type[CommandConfig]) -> ParentRules:
    """Return the rules that lie beside a program's `schema`."""
    return pkgutil.resolve_name(f"{schema.__module__.rpartition('.')[0]}.parents")


def inherits_from(literal: Values) -> RunFolder | None:
    """Return the run or export whose settings a command starts from, given its paths."""
    key = "resume_from" if literal.get("resume_from") else "init_from"
    if literal.get(key) is None:
        return None
    path, out = Path(literal[key]).expanduser(), literal.get("out")
    if out and (record := RunFolder(out).record()):  # once begun, it does not need its parent
        # The first release ignored `+init_from=`.
        return RunFolder(out) if "parent" in record else None
    run = run_of_checkpoint(path) or RunFolder(path)
    if not os.path.lexists(path):
        raise UserError(
            f"{key}={path} does not exist.",
            "Give one run, export or checkpoint. A path cannot be swept.",
        )
    return run if run.record() or key == "init_from" else None


def kept_settings(
    parent: Values, ours: Values, chosen: Collection[str], schema: type[CommandConfig]
) -> Values:
    """Return by dotted name the parent's settings that `ours` must take over from its groups.

    Args:
        chosen: the keys that the command has set, by itself or through its recipe.
    """
    present = flatten(ours)
    theirs = rules_of(schema).kept_keys(flatten(parent), present).items()
    kept = {key: x for key, x in theirs if key not in chosen and (key, x) not in present.items()}
    result = copy.deepcopy(ours)
    for key, value in kept.items():
        assign(result, key, value)
    # Another kind of section, such as another schedule, lacks some of the parent's keys.
    known = set(schema.known_keys(result))
    own_keys = dotted(parent).keys() - set(schema.known_keys(parent))
    return {key: value for key, value in kept.items() if key in known or key in own_keys}


def choices_of(parent: Values, offered: Mapping[str, Collection[str]]) -> Values:
    """Return the group options recorded in the parent's config, with `tuned` switched off."""
    names = {"size": parent.get("size"), "model": parent.get("model", {}).get("name")}
    chosen = {group: name for group, name in names.items() if name in offered.get(group, ())}
    return chosen | ({"tuned": "[]"} if "size" in offered else {})


def inherited(
    parent: Values, ours: Values, usual: Values, groups: Collection[str], is_branch: bool
) -> Values:
    """Return the parent's config, with what the command's groups have chosen.

    Args:
        ours, usual: unresolved configs composed from the parent's group options, with and
            without the command's `groups`.
    """
    kept = {key: value for key, value in parent.items() if key not in OF_THE_LAUNCH}
    assumed = {key: value for key, value in flatten(kept).items() if key in ours}
    config = copy.deepcopy(ours | assumed | kept)
    config |= {
        group: copy.deepcopy(ours[group]) for group in groups if group in ours.keys() - {"trainer"}
    }
    config["trainer"] |= {k: v for k, v in ours["trainer"].items() if k in Devices.model_fields}
    theirs, defaults = flatten(kept) | dotted(kept), dotted(usual)
    for key, value in dotted(ours).items():
        if defaults.get(key) != value:  # a group may also set keys outside its section
            assign(config, key, value)
        elif key in SIZES and key in theirs:
            assign(config, key, theirs[key])
        elif key in theirs and OmegaConf.is_interpolation(OmegaConf.create([value]), 0):
            # An interpolated key, such as the horizon, keeps following its source key.
            followed = theirs.get(value.removeprefix("${").removesuffix("}")) == theirs[key]
            assign(config, key, value if followed and not is_branch else theirs[key])
    return config
