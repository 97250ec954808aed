"""The trained parts on disk: `mone.json`, `model.safetensors` and the tokenizer."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from common.base.atomic import write_json
from common.base.checksums import checksum
from common.base.files import read_json, require_format
from common.base.hashing import weights_fingerprint
from common.base.plugins import call
from common.base.versions import require_transformers
from common.config.data import Data, Qa
from common.data.shards import DATA_VERSION
from common.data.tokenizer import Tokenizer
from common.errors import UserError, first_line
from common.runs.checkpoints import read_checkpoint, weights_in
from common.runs.folder import RunFolder, run_of_checkpoint
from common.tasks.prompts import trained_prompts
from mone.model.backbone import TINY, attach, load_backbone
from mone.model.network import MoNe
from mone.model.reader import Reader
from mone.model.settings import MemorySettings

PARTS_FORMAT = 1
DESCRIPTION, WEIGHTS = "mone.json", "model.safetensors"
RESTORE = "Copy the folder again."


class Parts(NamedTuple):
    """A trained model, without its backbone."""

    saved: dict[str, Any]  # what `mone.json` holds
    tensors: dict[str, torch.Tensor]
    tokenizer: Tokenizer
    folder: Path  # their folder, or for a checkpoint its run's model/


def describe_parts(model: MoNe, description: dict[str, Any]) -> dict[str, Any]:
    saved: dict[str, Any] = {"format": PARTS_FORMAT, "method": "mone" if model.memories else "lora"}
    return saved | description | {"memory": asdict(model.settings)}


def save_parts(model: MoNe, description: dict[str, Any], folder: Path) -> None:
    tensors = {key: tensor.cpu().contiguous() for key, tensor in model.trained_tensors().items()}
    saved = describe_parts(model, description)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / WEIGHTS)
    write_json(folder / DESCRIPTION, saved | {"fingerprint": _fingerprint(tensors, saved)})


def read_description(folder: Path) -> dict[str, Any]:
    saved = read_json(folder / DESCRIPTION)
    require_format(folder / DESCRIPTION, saved.get("format"), PARTS_FORMAT)
    if (
        missing := {"method", "backbone", "backbone_fingerprint", "data", "memory", "fingerprint"}
        - saved.keys()
    ):
        raise UserError(f"{folder / DESCRIPTION} lacks `{min(missing)}`.", RESTORE)
    return saved


def open_parts(run: str | Path) -> Parts:
    """Open a finished `mone train` run, an export or a checkpoint."""
    if trained_in := run_of_checkpoint(run):
        return _parts_in_checkpoint(Path(run).expanduser(), trained_in)
    folder = RunFolder(run).final_model(DESCRIPTION, "mone")
    saved = read_description(folder)
    try:
        tensors = load_file(folder / WEIGHTS)
    except (SafetensorError, OSError) as error:
        raise UserError(
            f"{folder / WEIGHTS} is missing, truncated or damaged: {first_line(error)}.", RESTORE
        ) from None
    if _fingerprint(tensors, saved) != saved["fingerprint"]:
        raise UserError(f"{folder} is damaged: its fingerprint does not match.", RESTORE)
    return Parts(saved, tensors, Tokenizer.saved_in(folder), folder)


def _parts_in_checkpoint(path: Path, run: RunFolder) -> Parts:
    """Checkpoints of release 0.1 have no description, so they use their finished run's."""
    checkpoint = read_checkpoint(path)
    if "description" not in checkpoint or run.is_finished():
        finished = open_parts(run.path)
        saved, tokenizer = finished.saved, finished.tokenizer
    else:
        saved = checkpoint["description"]
        is_tiny = saved["backbone"] == TINY
        tokenizer = (
            Tokenizer.saved_in(run.backbone) if is_tiny else Tokenizer.of_model(saved["backbone"])
        )
        if run.data_version(DATA_VERSION) == 1:
            tokenizer.prompt_format, tokenizer.start = 1, []
    named = ((key.removeprefix("model."), x) for key, x in weights_in(checkpoint).items())
    tensors = checkpoint.get("plain_weights") or dict(named)
    tensors = {key: tensor.clone() for key, tensor in tensors.items()}
    return Parts(
        saved | {"fingerprint": _fingerprint(tensors, saved)}, tensors, tokenizer, run.model
    )


def load(
    run: str | Path, device: str | torch.device = "cpu", backbone: str | None = None
) -> Reader:
    """Return the reader of a finished `mone train` run, an export or a checkpoint.

    Args:
        backbone: a Hub id or folder with the backbone's weights, if they have moved.
    """
    require_transformers()
    saved, tensors, tokenizer, folder = open_parts(run)
    name = backbone or (
        str(own_backbone(folder)) if saved["backbone"] == TINY else saved["backbone"]
    )
    fix = f"If it was moved, move it back, or set `backbone` in {folder / DESCRIPTION} to its path."
    frozen = load_backbone(name, if_missing=fix)
    if weights_fingerprint(frozen) != saved["backbone_fingerprint"]:
        raise UserError(
            f"The weights of {name} are not those that {run} was trained on.",
            f"Set `backbone` in {folder / DESCRIPTION} to a folder with the earlier ones.",
        )
    with torch.random.fork_rng():
        settings = call("memory", MemorySettings, saved["memory"])
        model = attach(frozen, settings, saved["method"] == "mone", is_stored=True)
    expected = {key: tensor.shape for key, tensor in model.trained_tensors().items()}
    if {key: tensor.shape for key, tensor in tensors.items()} != expected:
        raise UserError(f"The weights in {folder} do not fit its {DESCRIPTION}.", RESTORE)
    model.load_state_dict(tensors, strict=False)
    prompts = trained_prompts(tokenizer, saved["data"]["chat"])
    model = model.to(device).eval()
    names = saved["fingerprint"], saved["backbone"]
    return Reader(model, prompts, *names, _prefixes(saved), trained_on=saved["data"])


def _prefixes(saved: dict[str, Any]) -> tuple[str, str]:
    target, data = Qa.chosen_for[0], saved["data"] | {"_target_": saved.get("source")}
    if (keys := Data.view(data).task_keys(target)).given().get("_target_") != target:
        return "", ""
    questions = Qa.view(keys.given())
    return questions.question_prefix, questions.answer_prefix


def own_backbone(folder: Path) -> Path:
    """Return a tiny backbone's folder: inside an export, or beside a run's model/."""
    return folder / "backbone" if (folder / "backbone").is_dir() else folder.parent / "backbone"


def _fingerprint(tensors: dict[str, torch.Tensor], saved: dict[str, Any]) -> str:
    settings = json.dumps(saved["memory"], sort_keys=True)
    return checksum(tensors, {"backbone": saved["backbone_fingerprint"], "memory": settings})
