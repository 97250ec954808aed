"""What both exports' model cards share. Cards get published, so they omit local paths.

A card's YAML header is an export's only record of where its weights come from. Its `trainings`
lists each run that shaped them, oldest first, and its licence passes on to every descendant:

    license: cc-by-sa-4.0
    trainings:
    - {data: FineWeb, tokens: 5120}
    - {data: Local, tokens: 512}
"""

import os
import re
import shutil
from pathlib import Path

import yaml

from common.base.files import parse_fault
from common.base.markdown import escaped
from common.config.data import NiahFwe
from common.config.values import Values
from common.errors import UserError
from common.runs.checkpoints import read_checkpoint
from common.runs.folder import RunFolder, run_of_checkpoint

CARD_FILE = "README.md"
TERMS = ("license", "license_name", "license_link", "datasets", "base_model")
TERMS_FILES = (CARD_FILE, "LICENSE", "NOTICE")  # what to fetch of a model on the Hub
NOTICES = re.compile(r"(LICEN[CS]E|NOTICE)(\.txt|\.md)?")


def run_of(model: Path) -> RunFolder | None:
    """Return the run that trained the model in a folder. An export has none, even inside one."""
    folder = Path(os.path.abspath(model))  # noqa: PTH100, as `resolve` would follow a linked model/
    run = RunFolder(folder.parent)
    return run if folder == run.model and run.record() else None


def read_card(export: Path) -> str:
    file = export / CARD_FILE
    return file.read_text("utf-8-sig", errors="replace") if file.is_file() else ""


def header_of(source: Path) -> Values:
    """Return what a card's header says of the origin of a run, a checkpoint or an export."""
    run = run_of_checkpoint(source) or run_of(source) or RunFolder(source)
    if not run.record():
        return _read_header(source)
    own = {"data": _data_name(run), "tokens": _tokens(run, source)}
    if not (parent := run.record().get("parent")):
        return _read_header(run.backbone) | {"trainings": [own]}
    earlier = parent.get("origin") or _origin_if_still_there(parent)
    # A branch counts its parent's tokens among its own.
    trainings = earlier["trainings"][: -1 if parent["key"] == "resume_from" else None]
    return earlier | {"trainings": [*trainings, own]}


def origin_of(parent: Path) -> Values:
    """Return the part of `header_of` that a child inherits. `{}` is an unrecorded training."""
    header = header_of(parent)
    terms = {key: header[key] for key in TERMS if key in header}
    return terms | {"trainings": header.get("trainings") or [{}]}


def earlier_trainings(header: Values) -> str:
    """Return the trainings before the last one, in Markdown, or nothing if there are none."""
    descriptions = [
        escaped(str(each.get("data", "a training that is not recorded")))
        + (f", for {each['tokens']:,} tokens" if isinstance(each.get("tokens"), int) else "")
        for each in header.get("trainings", [])[:-1]
    ]
    return "; then ".join(descriptions)


def write_card(folder: Path, header: Values, text: str, source: Path) -> None:
    """Write the card into `folder`, with the licence files of the folder `source`."""
    if licence := header.get("license_name") or header.get("license"):
        text += f"\n## Licence\n\nThese weights inherit the licence {escaped(str(licence))}.\n"
    _write_with_notices(folder, header, text, source)


def keep_terms(base: Path, hub_id: str | None, folder: Path) -> None:
    """Write to a run's backbone/ what its exports inherit from the pretrained model in `base`."""
    header = header_of(base)
    terms = {key: header[key] for key in TERMS if key in header}
    if "trainings" not in header:  # another's card names the base of the base
        terms.pop("base_model", None)
    _write_with_notices(folder, terms | ({"base_model": hub_id} if hub_id else {}), "", base)


def _write_with_notices(folder: Path, header: Values, text: str, source: Path) -> None:
    head = yaml.safe_dump(header, sort_keys=False, allow_unicode=True)
    (folder / CARD_FILE).write_text(f"---\n{head}---\n\n{text}", encoding="utf-8")
    run = run_of_checkpoint(source) or run_of(source)
    for file in (*(run.backbone.glob("*") if run else ()), *source.glob("*")):
        if NOTICES.fullmatch(file.name) and file.is_file():
            shutil.copyfile(file, folder / file.name)


def _read_header(export: Path) -> Values:
    card = read_card(export)
    found = re.match(r"\s*---\n(.*?\n)?---", card, re.S)
    fix = "Repair it: the model's licence and its earlier training are taken from there."
    if "\0" in card or (card.startswith("---") and not found):
        raise UserError(f"{export / CARD_FILE} is damaged or cut short.", fix)
    try:
        header = dict(yaml.safe_load(found[1] or "") or {}) if found else {}
        header |= {key: list(map(dict, header[key])) for key in header.keys() & {"trainings"}}
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise UserError(
            f"The header of {export / CARD_FILE} cannot be read: {parse_fault(error)}.", fix
        ) from None
    return header


def _origin_if_still_there(parent: Values) -> Values:
    """For a record that has no `origin`, ask the parent itself, if it is still in its place."""
    path = Path(parent["path"])
    run = run_of_checkpoint(path, must_exist=False) or RunFolder(path)
    is_there = parent.get("id") and path.exists() and run.record().get("id") == parent["id"]
    return origin_of(path) if is_there else {"trainings": [{}]}


def _data_name(run: RunFolder) -> str:
    data = run.training().data
    if isinstance(data, NiahFwe):
        return f"Generated tasks ({', '.join(dict.fromkeys(data.tasks))})"
    return data.card_name() if data.titles else f"A custom source, {data.target}"


def _tokens(run: RunFolder, source: Path) -> int | None:
    if run_of_checkpoint(source):
        return read_checkpoint(source)["tokens"]
    return (run.metrics() or [{}])[-1].get("tokens")
