"""A command with `init_from` or `resume_from` takes the keys that it leaves out from its parent."""

import copy
import os
import pkgutil
from collections.abc import Collection
from pathlib import Path
from typing import Protocol

from common.cli.arguments import key_of
from common.cli.yaml_files import YamlFiles, escaped
from common.config.training import Devices
from common.config.values import Values, assign, dotted
from common.errors import UserError
from common.runs.folder import RunFolder, run_of_checkpoint
from common.runs.stored import flatten

# A command that chooses one of these starts from that group's values instead of the parent's.
WHOLE_RECIPES = ("size", "recipe")
NOT_INHERITED = ("out", "dry_run", "init_from", "resume_from", "logger")
# When a group replaces a section, these keep the parent's values unless the option sets them.
SIZES = (
    *("data.context", "data.batch_size", "data.micro_batch_size", "data.validation_samples"),
    "data.reset_documents",
    *("model.hidden_size", "model.num_hidden_layers", "model.intermediate_size"),
    *("model.num_heads", "model.head_dim", "model.value_expansion"),
    *("model.tie_word_embeddings", "schedule.blocks"),
)


class ParentRules(Protocol):
    """What each program's `schema.parents` module says about its models."""

    def kept_keys(self, parent: Values, ours: Values) -> Values:
        """Return the parent's keys that set how its weights are used. All keys are dotted."""

    def exported_keys(self, folder: Path) -> tuple[list[str], Values]:
        """Return the group overrides and the dotted keys or sections that an export records."""


def parent_of(paths: Values) -> RunFolder | None:
    """Return the run or export whose keys a command inherits, given its literal values."""
    key = "resume_from" if paths.get("resume_from") else "init_from"
    if paths.get(key) is None:
        return None
    path, out = Path(paths[key]).expanduser(), paths.get("out")
    if out and (record := RunFolder(out).record()):  # once begun, it does not need its parent
        return RunFolder(out) if "parent" in record else None
    run = run_of_checkpoint(path) or RunFolder(path)
    if not os.path.lexists(path):
        raise UserError(
            f"{key}={path} does not exist.",
            "Give one run, export or checkpoint. A path cannot be swept.",
        )
    return run if run.record() or key == "init_from" else None


def compose_child(
    files: YamlFiles, parent: RunFolder, overrides: list[str], is_branch: bool
) -> Values:
    """Return the unresolved keys of a run that starts from `parent`.

    Args:
        is_branch: whether it continues the parent's training, instead of taking its weights alone.
    """
    theirs = _run_config(files, parent) if parent.record() else _export_config(files, parent.path)
    if not theirs:
        return files.compose(overrides)
    groups = {key_of(each): each for each in overrides if key_of(each) in files.groups}
    if groups.keys() & WHOLE_RECIPES:
        composed = files.compose(overrides)
    else:
        others = [override for override in overrides if key_of(override) not in groups]
        inherited = {key: value for key, value in theirs.items() if key not in groups}
        files.require_trusted(inherited, overridden=set(map(key_of, others)))
        composed = files.compose(others, start=_with_groups(files, theirs, groups, is_branch))
    if not is_branch:
        chosen = _chosen_keys(files, overrides, groups)
        kept = _kept_settings(files, theirs, files.resolve(composed), chosen)
        files.require_trusted(kept)
        for key, value in kept.items():
            assign(composed, key, escaped(value))
    return composed


def _rules(files: YamlFiles) -> ParentRules:
    schema_package = files.schema.__module__.rpartition(".")[0]
    return pkgutil.resolve_name(f"{schema_package}.parents")


def _run_config(files: YamlFiles, run: RunFolder) -> Values:
    if files.schema.missing_keys(run.config()):
        raise UserError(
            f"{run.config_file} is not a complete config for this command.",
            "Use a parent that was trained by the same command.",
        )
    return files.read_saved(run.config_file)


def _export_config(files: YamlFiles, folder: Path) -> Values:
    """Return the default config with all that an export records, or nothing for another folder."""
    groups, recorded = _rules(files).exported_keys(folder)
    if not recorded:
        return {}
    config = files.resolve(files.compose(groups))
    usual = dotted(config)
    for key, value in recorded.items():
        assign(config, key, value)
    for key in files.schema.known_keys(config):
        if key in usual and key not in dotted(config):
            assign(config, key, usual[key])
    return files.schema.with_defaults(config)


def _with_groups(
    files: YamlFiles, parent: Values, groups: dict[str, str], is_branch: bool
) -> Values:
    """Return the parent's config, changed as the command's `groups` would change it."""
    names = {"size": parent.get("size"), "model": parent.get("model", {}).get("name")}
    parents_groups = {
        group: f"{group}={name}"
        for group, name in names.items()
        if name in files.groups.get(group, ())
    }
    usual = files.schema.with_defaults(files.compose([*parents_groups.values()]))
    ours = files.schema.with_defaults(files.compose([*(parents_groups | groups).values()]))

    inherited = {key: value for key, value in escaped(parent).items() if key not in NOT_INHERITED}
    sections = {group: ours[group] for group in groups if group in ours and group != "trainer"}
    config = copy.deepcopy(ours | inherited | sections)
    config["trainer"] |= {key: ours["trainer"][key] for key in Devices.model_fields}

    theirs, usual = dotted(inherited), dotted(usual)
    for key, value in dotted(ours).items():
        if usual.get(key) != value:  # a group may also set keys outside its section
            assign(config, key, value)
        elif key in theirs and key in SIZES:
            assign(config, key, theirs[key])
        elif key in theirs and isinstance(value, str) and "${" in value:
            # An interpolated key, such as the horizon, keeps following its source key.
            followed = theirs.get(value.removeprefix("${").removesuffix("}")) == theirs[key]
            assign(config, key, value if followed and not is_branch else theirs[key])
    return config


def _chosen_keys(files: YamlFiles, overrides: list[str], groups: dict[str, str]) -> set[str]:
    """Return the keys that the command sets, by itself or through its recipe."""
    chosen = set(map(key_of, overrides)) | {f"{group}.name" for group in groups}
    if "recipe" in groups:
        others = [override for group, override in groups.items() if group != "recipe"]
        plain = dotted(files.resolve(files.compose(others)))
        ours = dotted(files.resolve(files.compose([*groups.values()])))
        chosen |= {key for key, value in ours.items() if plain.get(key) != value}
    return chosen


def _kept_settings(
    files: YamlFiles, parent: Values, ours: Values, chosen: Collection[str]
) -> Values:
    """Return the parent's dotted keys that keep a group from changing how its weights are used."""
    present = flatten(ours)
    kept = {
        key: value
        for key, value in _rules(files).kept_keys(flatten(parent), present).items()
        if key not in chosen and (key, value) not in present.items()
    }
    for key, value in kept.items():
        assign(ours, key, value)
    # Another kind of section, such as another schedule, lacks some of the parent's keys.
    dropped = set(files.schema.known_keys(parent)) - set(files.schema.known_keys(ours))
    return {key: value for key, value in kept.items() if key not in dropped}
