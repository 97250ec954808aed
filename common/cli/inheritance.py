"""A command with `init_from` or `resume_from` takes the keys that it leaves out from its parent."""

import copy
from collections.abc import Collection
from pathlib import Path

from omegaconf import OmegaConf

from common.config.values import Values, assign, dotted
from common.run_folder import RunFolder, run_of_checkpoint

RECIPES = ("size", "recipe", "backbone")  # each brings its own value of nearly every key
OF_THE_LAUNCH = ("out", "dry_run", "init_from", "resume_from", "logger")
DEVICE_KEYS = ("accelerator", "devices", "num_nodes", "strategy")
DATA_SIZES = ("context", "batch_size", "micro_batch_size", "validation_samples")


def inherits_from(literal: Values, groups: Collection[str]) -> RunFolder | None:
    """Return the run whose config a command starts from, given its paths and chosen groups."""
    parent = literal.get("resume_from") or literal.get("init_from")
    if parent is None or any(group in RECIPES for group in groups):
        return None
    path = Path(parent).expanduser()
    if (run := run_of_checkpoint(path, must_exist=False) or RunFolder(path)).record():
        return run
    # A run that has begun no longer needs its parent.
    begun = RunFolder(literal.get("out") or path)
    return begun if not path.exists() and begun.record() else None


def inherited(parent: Values, ours: Values, usual: Values, groups: Collection[str]) -> Values:
    """Return the parent's config, with what the command's groups have chosen.

    Args:
        ours, usual: unresolved, composed with those groups and with none.
    """
    kept = {key: value for key, value in parent.items() if key not in OF_THE_LAUNCH}
    config = copy.deepcopy(ours | kept)
    defaults = dotted(usual)
    for key, value in dotted(ours).items():  # a group may also set keys outside its section
        if key.partition(".")[0] not in groups and defaults.get(key) != value:
            assign(config, key, value)
    config |= {group: copy.deepcopy(ours[group]) for group in groups if group != "trainer"}
    config["trainer"] |= {key: ours["trainer"][key] for key in DEVICE_KEYS}
    for key in DATA_SIZES:
        if ours["data"][key] == usual["data"][key] and key in parent.get("data", ()):
            config["data"][key] = parent["data"][key]
    # What followed another key in the parent, as the horizon does the context, goes on doing so.
    resolved = dotted(parent)
    for key, value in dotted(ours).items():
        if key in resolved and OmegaConf.is_interpolation(OmegaConf.create([value]), 0):
            followed = value.removeprefix("${").removesuffix("}")
            if resolved.get(followed) == resolved[key] and key not in OF_THE_LAUNCH:
                assign(config, key, value)
    return config
