"""`reproduce.json`, which tells a report what targets its folder holds."""

import os
import pkgutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

from filelock import FileLock

from common.base.atomic import write_json, writing
from common.base.files import read_json, require_format
from common.cli.arguments import key_of
from common.cli.config import Composer
from common.cli.defaults import current_version, earlier_values
from common.config.stored import is_free
from common.config.values import Values, assign
from common.config.verbs import Scale
from common.errors import UserError
from common.report.exhibit import Exhibit
from common.report.writing import describe_scale
from common.reproduce.plan import Paper, Plan
from common.runs.folder import RunFolder

MANIFEST, MANIFEST_FORMAT = "reproduce.json", 1
SCALES = {
    "smoke": "Scale: smoke, a check of the pipeline whose results mean nothing.",
    "laptop": "Scale: laptop, far below the paper's.",
    "gpu": "Scale: one GPU.",
}
UNRECORDED_DEFAULTS = 2  # the last version whose manifests did not name it


def _read_manifest(out: Path) -> dict[str, Any]:
    if not os.path.isfile(out / MANIFEST):  # noqa: PTH113, as Path's raises for a name too long
        return {}
    saved = read_json(out / MANIFEST)
    require_format(out / MANIFEST, saved.get("format"), MANIFEST_FORMAT)
    if missing := {"program", "scale", "targets"} - saved.keys():
        raise UserError(f"{out / MANIFEST} lacks `{min(missing)}`.", "Delete it, and run again.")
    return saved


def keep_defaults(values: Values, given: Collection[str], out: Path, program: str) -> list[str]:
    """Give a scale the values that it had when `out` was begun, and return the keys that change."""
    if not (saved := _read_manifest(out)):
        return []
    earlier = earlier_values(values, given, saved.get("defaults", UNRECORDED_DEFAULTS))
    for key, value in earlier.items():
        assign(values, key, value)
    return [key for key in earlier if key.startswith(f"{program}.")]


def note_targets(out: Path, program: str, plan: Plan, names: list[str], given: list[str]) -> None:
    RunFolder(out).require_writable()
    with writing(out), FileLock(out / ".reproduce.lock"):
        new = {"format": MANIFEST_FORMAT, "program": program, "scale": plan.scale, "targets": {}}
        saved: dict[str, Any] = _read_manifest(out) or new | {"defaults": current_version()}
        if (saved["program"], saved["scale"]) != (program, plan.scale):
            raise UserError(
                f"{out} holds `{saved['program']} reproduce` at scale={saved['scale']}.",
                "Choose another out=.",
            )
        saved["targets"] |= {
            name: {"settings": plan.settings, "overrides": given} for name in names
        }
        write_json(out / MANIFEST, saved)


def exhibits_of(paper: Paper, out: Path, program: str) -> list[Exhibit]:
    if not (saved := _read_manifest(out)):
        return []
    if saved["program"] != program:
        raise UserError(
            f"{out} was not written by {program}.", f"Run `{saved['program']} report` on it."
        )
    exhibits: list[Exhibit] = []
    usual = Composer(
        pkgutil.resolve_name(f"{program}.schema.verbs:ReproduceConfig")
    ).compose()  # for the keys that an older manifest lacks
    keep_defaults(usual, (), out, program)
    for name, target in (paper.targets | paper.studies).items():
        if entry := saved["targets"].get(name):
            settings = usual[program] | entry["settings"]
            plan: Plan[Scale] = Plan(paper, out, saved["scale"], settings, entry["overrides"])
            own = target(plan)
            changes = [o for o in entry["overrides"] if not is_free(key_of(o))]
            scale = SCALES.get(plan.scale, f"Scale: {plan.scale}.")
            scale = " ".join(filter(None, [scale, describe_scale(list(plan.runs.values()))]))
            for exhibit in own:
                exhibit.scale = f"{exhibit.scale or scale} {exhibit.caveat}".strip()
                exhibit.note += f" Run with: {' '.join(changes)}" if changes else ""
            exhibits += own
    return exhibits
