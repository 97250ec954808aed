"""Opening a trained model."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import PreTrainedTokenizerFast

from common.errors import UserError, first_line
from common.files import read_json
from common.run_folder import RunFolder
from proteus.config import ProteusConfig
from proteus.model import ProteusForCausalLM

RESTORE = "Copy the folder again. In a run, delete model/ and repeat its `proteus train` command."


def load(run: str | Path) -> tuple[ProteusForCausalLM, Any]:
    """Return the float32 model and the tokenizer of a finished run, or of an export.

    Unlike `from_pretrained`, it refuses incomplete weights rather than filling them at random.
    """
    folder = model_folder(run)
    settings = read_json(folder / "config.json")
    if settings.get("model_type") != ProteusConfig.model_type:
        raise UserError(
            f"{folder} holds a {settings.get('model_type')} model, not one of ours.",
            "Give the out= of a `proteus train` or `proteus export`.",
        )
    for file in sorted(folder.glob("*.safetensors")) or [folder / "model.safetensors"]:
        try:
            with safe_open(file, "pt"):
                pass
        except (SafetensorError, OSError) as error:
            raise UserError(
                f"{file} is missing, cut off or damaged: {first_line(error)}.", RESTORE
            ) from None
    loaded: Any = ProteusForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        use_safetensors=True,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    model, report = loaded
    if any(report[key] for key in ("missing_keys", "mismatched_keys", "unexpected_keys")):
        raise UserError(f"The weights in {folder} do not fit its config.json.", RESTORE)
    try:
        return model, PreTrainedTokenizerFast.from_pretrained(folder)
    except Exception as error:  # `tokenizers` raises a bare Exception
        raise UserError(
            f"The tokenizer in {folder} is missing or damaged: {first_line(error)}.", RESTORE
        ) from None


def model_folder(run: str | Path) -> Path:
    """Return where the model of a run folder or an export lies."""
    folder = RunFolder(run)
    for candidate in (folder.model, folder.path):
        if (candidate / "config.json").is_file():
            return candidate
    if record := folder.record():
        raise UserError(
            f"The run {run} has no final model; its status is {record.get('status')}.",
            "Repeat its `proteus train` command to finish it.",
        )
    cause = "is neither a run nor an export" if folder.path.exists() else "does not exist"
    raise UserError(
        f"{run} {cause}.", "Give the out= of a `proteus train`; in a sweep, one job's folder."
    )
