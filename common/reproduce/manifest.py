"""`reproduce.json`, which tells a report what targets its folder holds."""

import json
import os
import shlex
from collections.abc import Callable, Collection
from pathlib import Path

from filelock import FileLock

from common.base.atomic import write_json, writing
from common.base.files import read_json, require_format
from common.base.versions import __version__
from common.cli.arguments import key_of
from common.config.values import Values
from common.config.verbs import Scale
from common.errors import UserError
from common.report.command import MANIFEST
from common.report.exhibit import Exhibit
from common.report.scale import describe_scale
from common.reproduce.budget import Choice
from common.reproduce.plan import Paper, Plan
from common.runs import upgrade
from common.runs.folder import RunFolder
from common.runs.stored import is_free

MANIFEST_FORMAT = 1
SCALES = {
    "smoke": "Scale: smoke, a check of the pipeline whose results mean nothing.",
    "laptop": "Scale: laptop, far below the paper's.",
    "gpu": "Scale: one GPU.",
}


def _read_manifest(out: Path) -> Values:
    if not os.path.isfile(out / MANIFEST):  # noqa: PTH113, as Path's raises for a name too long
        return {}
    saved = read_json(out / MANIFEST)
    require_format(out / MANIFEST, saved.get("format"), MANIFEST_FORMAT)
    if missing := {"program", "scale", "targets"} - saved.keys():
        raise UserError(f"{out / MANIFEST} lacks `{min(missing)}`.", "Delete it, and run again.")
    try:
        return upgrade.reproduction(saved)
    except (AttributeError, KeyError, TypeError):
        raise UserError(f"{out / MANIFEST} is damaged.", "Delete it, and run again.") from None


def require_same_scale(
    plan: Plan[Scale], planned: Callable[[Scale], Plan[Scale]], given: Collection[str]
) -> None:
    """Refuse a folder that holds another scale, or in which this one meant other jobs.

    Args:
        planned: plans the same targets with other keys of the scale.
        given: the keys that the command sets, and that may therefore differ.
    """
    paper, saved = plan.paper, _read_manifest(plan.out)
    _require_own(plan, saved)
    ours = plan.keys.to_dict()
    for entry in saved.get("targets", {}).values():
        changed = {
            key: value
            for key, value in paper.scale.parse(entry["settings"])
            if (key in entry["settings"] or not value)  # a key that it lacks was switched off
            and value != ours.get(key, value)
            and f"{paper.program}.{key}" not in given
        }
        if entry["release"] == __version__ or not changed:
            continue
        if planned(plan.keys.replace(**changed)).jobs != plan.jobs:
            keys = [f"{paper.program}.{key}={json.dumps(value)}" for key, value in changed.items()]
            raise UserError(
                f"An earlier release began {plan.out}, and scale={plan.scale} has changed since.",
                f"Choose another out=, or go on with its values: {shlex.join(keys)}",
            )


def has_begun(out: Path) -> bool:
    return bool(_read_manifest(out).get("targets"))


def stored_choice(out: Path) -> Choice | None:
    if (stored := _read_manifest(out).get("budget")) is None:
        return None
    try:
        return Choice.model_validate(stored)
    except ValueError:
        raise UserError(f"{out / MANIFEST} is damaged.", "Delete it, and run again.") from None


def note_choice(plan: Plan[Scale], choice: Choice) -> None:
    """Store a budget's choice before any job begins, so that it cannot outgrow what is fetched."""
    _require_own(plan, _read_manifest(plan.out))
    note_targets(plan, [], [], choice)


def note_targets(
    plan: Plan[Scale], names: list[str], overrides: list[str], choice: Choice | None
) -> None:
    out = plan.out
    new: Values = {"format": MANIFEST_FORMAT, "program": plan.paper.program, "scale": plan.scale}
    new |= {"budget": choice.to_dict()} if choice else {}
    entry = {"release": __version__, "settings": plan.keys.to_dict(), "overrides": overrides}
    RunFolder(out).require_writable()
    with writing(out), FileLock(out / ".reproduce.lock"):
        targets = _read_manifest(out).get("targets", {}) | dict.fromkeys(names, entry)
        write_json(out / MANIFEST, new | {"targets": targets})


def _require_own(plan: Plan[Scale], saved: Values) -> None:
    if saved and (saved["program"], saved["scale"]) != (plan.paper.program, plan.scale):
        raise UserError(
            f"{plan.out} holds `{saved['program']} reproduce` at scale={saved['scale']}.",
            "Choose another out=.",
        )


def exhibits_of(paper: Paper, out: Path) -> list[Exhibit]:
    if not (saved := _read_manifest(out)):
        return []
    if saved["program"] != paper.program:
        raise UserError(
            f"{out} was not written by {paper.program}.", f"Run `{saved['program']} report` on it."
        )
    exhibits: list[Exhibit] = []
    for name, target in (paper.targets | paper.studies).items():
        if entry := saved["targets"].get(name):
            keys = paper.scale.parse(entry["settings"], f"{paper.program}.")
            plan = Plan(paper, out, saved["scale"], keys, entry["overrides"])
            own = target(plan)
            changes = [o for o in entry["overrides"] if not is_free(key_of(o))]
            scale = SCALES.get(plan.scale, f"Scale: {plan.scale}.")
            trained = describe_scale(list(plan.runs.values()), paper.wording.names)
            scale = f"{scale} {trained}".strip()
            for exhibit in own:
                exhibit.scale = f"{exhibit.scale or scale} {exhibit.caveat}".strip()
                exhibit.note += f" Run with: {' '.join(changes)}" if changes else ""
            exhibits += own
    return exhibits
