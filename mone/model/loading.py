"""The trained parts on disk: `mone.json`, `model.safetensors` and the tokenizer."""

import json
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from common.base.atomic import write_json
from common.base.checksums import checksum
from common.base.files import read_json, require_format
from common.base.hashing import weights_fingerprint
from common.base.plugins import require_trusted
from common.base.versions import require_transformers
from common.config.data import QaSettings, task_keys
from common.config.values import Values
from common.data.rules import DATA_VERSION
from common.data.tokenizer import Tokenizer
from common.errors import UserError, first_line
from common.runs import upgrade
from common.runs.checkpoints import read_checkpoint, weights_in
from common.runs.folder import RunFolder, run_of_checkpoint
from common.tasks.prompts import trained_prompts
from mone.model.backbone import attach, load_backbone
from mone.model.network import MoNe
from mone.model.reader import Reader
from mone.schema.model import TINY, MemoryKeys

PARTS_FORMAT = 1
DESCRIPTION, WEIGHTS = "mone.json", "model.safetensors"
NEEDED = {"method", "backbone", "backbone_fingerprint", "data", "memory", "fingerprint"}
RESTORE = "Copy the folder again."
Description = Values  # what `mone.json` holds


class Parts(NamedTuple):
    """A trained model, without its backbone."""

    stored: Description  # as it was written: its fingerprint hashes `memory` in that form
    tensors: dict[str, torch.Tensor]
    tokenizer: Tokenizer
    folder: Path  # their folder, or for a checkpoint its run's model/

    @property
    def saved(self) -> Description:
        """The description with today's keys."""
        return upgrade.mone_model(self.stored)


def describe_parts(model: MoNe, description: Description) -> Description:
    head: Values = {"format": PARTS_FORMAT, "method": "mone" if model.memories else "lora"}
    return head | description | {"memory": model.settings.to_dict()}


def save_parts(model: MoNe, description: Description, folder: Path) -> None:
    tensors = {key: tensor.cpu().contiguous() for key, tensor in model.trained_tensors().items()}
    saved = describe_parts(model, description)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / WEIGHTS)
    write_json(folder / DESCRIPTION, saved | {"fingerprint": _fingerprint(tensors, saved)})


def _read_description(folder: Path) -> Description:
    saved = read_json(folder / DESCRIPTION)
    require_format(folder / DESCRIPTION, saved.get("format"), PARTS_FORMAT)
    if missing := NEEDED - saved.keys():
        raise UserError(f"{folder / DESCRIPTION} lacks `{min(missing)}`.", RESTORE)
    return saved


def open_parts(run: str | Path) -> Parts:
    """Open a finished `mone train` run, an export or a checkpoint."""
    if trained_in := run_of_checkpoint(run):
        return _parts_in_checkpoint(Path(run).expanduser(), trained_in)
    folder = RunFolder(run).final_model(DESCRIPTION, "mone")
    stored = _read_description(folder)
    try:
        tensors = load_file(folder / WEIGHTS)
    except (SafetensorError, OSError) as error:
        raise UserError(
            f"{folder / WEIGHTS} is missing, truncated or damaged: {first_line(error)}.", RESTORE
        ) from None
    if _fingerprint(tensors, stored) != stored["fingerprint"]:
        raise UserError(f"{folder} is damaged: its fingerprint does not match.", RESTORE)
    return Parts(stored, tensors, Tokenizer.saved_in(folder), folder)


def _parts_in_checkpoint(path: Path, run: RunFolder) -> Parts:
    checkpoint = read_checkpoint(path)
    stored = checkpoint.get("description")
    if stored is None or run.is_finished():  # the user may have corrected its `backbone`
        finished = open_parts(run.path)
        stored = finished.stored | {"memory": (stored or finished.stored)["memory"]}
        tokenizer = finished.tokenizer
    else:
        name = stored["backbone"]
        tokenizer = Tokenizer.saved_in(run.backbone) if name == TINY else Tokenizer.of_model(name)
        tokenizer = tokenizer.for_data_version(run.data_version(DATA_VERSION))
    named = ((key.removeprefix("model."), x) for key, x in weights_in(checkpoint).items())
    tensors = checkpoint.get("plain_weights") or dict(named)
    tensors = {key: tensor.clone() for key, tensor in tensors.items()}
    stored = stored | {"fingerprint": _fingerprint(tensors, stored)}
    return Parts(stored, tensors, tokenizer, run.model)


def load(
    run: str | Path, device: str | torch.device = "cpu", backbone: str | None = None
) -> Reader:
    """Return the reader of a finished `mone train` run, an export or a checkpoint.

    Args:
        backbone: a Hub id or folder with the backbone's weights, if they have moved.
    """
    require_transformers()
    parts = open_parts(run)
    saved, folder = parts.saved, parts.folder
    settings = MemoryKeys.parse(saved["memory"], "memory.")
    require_trusted("memory", settings.kind)
    if settings.model_extra and not settings.is_open:
        cause = f"{folder / DESCRIPTION} has the unknown key memory.{min(settings.model_extra)}."
        raise UserError(cause, "Upgrade proteus-mone.")
    name = backbone or (own_backbone(folder) if saved["backbone"] == TINY else saved["backbone"])
    fix = f"If it was moved, move it back, or set `backbone` in {folder / DESCRIPTION} to its path."
    frozen = load_backbone(name, if_missing=fix)
    if weights_fingerprint(frozen) != saved["backbone_fingerprint"]:
        raise UserError(
            f"The weights of {name} are not those that {run} was trained on.",
            f"Set `backbone` in {folder / DESCRIPTION} to a folder with the earlier ones.",
        )
    with torch.random.fork_rng():
        model = attach(frozen, settings, with_memory=saved["method"] == "mone", is_stored=True)
    expected = {key: tensor.shape for key, tensor in model.trained_tensors().items()}
    if {key: tensor.shape for key, tensor in parts.tensors.items()} != expected:
        raise UserError(f"The weights in {folder} do not fit its {DESCRIPTION}.", RESTORE)
    model.load_state_dict(parts.tensors, strict=False)
    return Reader(
        model.to(device).eval(),
        trained_prompts(parts.tokenizer, saved["data"]["chat"]),
        fingerprint=saved["fingerprint"],
        backbone=saved["backbone"],
        prefixes=_prefixes(saved),
        trained_on=saved["data"],
    )


def _prefixes(saved: Description) -> tuple[str, str]:
    keys = task_keys(saved["data"] | {"_target_": saved["source"]}, "qa")
    if keys.get("_target_") != "qa":
        return "", ""
    questions = QaSettings.parse(keys, "data.")
    return questions.question_prefix, questions.answer_prefix


def own_backbone(folder: Path) -> Path:
    """Return a tiny backbone's folder: inside an export, or beside a run's model/."""
    return folder / "backbone" if (folder / "backbone").is_dir() else folder.parent / "backbone"


def _fingerprint(tensors: dict[str, torch.Tensor], saved: Description) -> str:
    settings = json.dumps(saved["memory"], sort_keys=True)
    return checksum(tensors, {"backbone": saved["backbone_fingerprint"], "memory": settings})
