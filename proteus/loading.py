"""Opening a trained model."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from common.data.tokenizer import load_saved
from common.errors import UserError, first_line
from common.files import read_json
from common.run_folder import RunFolder
from proteus.config import ProteusConfig
from proteus.model import ProteusForCausalLM

RESTORE = "Copy the folder again. In a run, delete model/ and repeat its `proteus train` command."


def load(run: str | Path, trust_remote_code: bool = False) -> tuple[ProteusForCausalLM, Any]:
    """Return the float32 model and the tokenizer of a finished run, or of an export.

    Unlike `from_pretrained`, it refuses incomplete weights rather than filling them at random.

    Args:
        trust_remote_code: import the module of a mixer or schedule that the folder names.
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
        trust_remote_code=trust_remote_code,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    model, report = loaded
    if any(report[key] for key in ("missing_keys", "mismatched_keys", "unexpected_keys")):
        raise UserError(f"The weights in {folder} do not fit its config.json.", RESTORE)
    return model, load_saved(folder)


def model_folder(run: str | Path) -> Path:
    return RunFolder(run).final_model("config.json", "proteus")
