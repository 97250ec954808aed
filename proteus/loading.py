"""Opening a trained model."""

from pathlib import Path
from typing import Any

import torch
from transformers import TokenizersBackend

from common.base.checksums import DamagedError, load_checked
from common.base.files import read_json
from common.base.plugins import trusting_saved_names
from common.data.rules import DATA_VERSION
from common.data.tokenizer import Tokenizer, load_saved
from common.errors import UserError
from common.runs.checkpoints import read_checkpoint, weights_in
from common.runs.folder import RunFolder, run_of_checkpoint
from proteus.config import ProteusConfig, model_config
from proteus.model import ProteusForCausalLM
from proteus.schema.training import TrainConfig
from proteus.tokenizer import tokenizer_of_run

RESTORE = "Copy the folder again. In a run, delete model/ and repeat its `proteus train` command."


def load(
    run: str | Path, trust_remote_code: bool = False
) -> tuple[ProteusForCausalLM, TokenizersBackend]:
    """Return the float32 model and the tokenizer of a finished run, an export or a checkpoint.

    Unlike `from_pretrained`, it refuses weights that are incomplete or damaged.

    Args:
        trust_remote_code: import the module of a mixer or schedule that the folder names.
    """
    if trained_in := run_of_checkpoint(run):
        with trusting_saved_names(trust_remote_code):
            return _load_checkpoint(Path(run).expanduser(), trained_in)
    folder = model_folder(run)
    settings = read_json(folder / "config.json")
    if settings.get("model_type") != ProteusConfig.model_type:
        raise UserError(
            f"{folder} holds a {settings.get('model_type')} model, not a Proteus one.",
            "Give the out= of a `proteus train` or `proteus export`.",
        )
    for file in sorted(folder.glob("*.safetensors")) or [folder / "model.safetensors"]:
        try:
            load_checked(file, required=False)
        except DamagedError as error:
            raise UserError(f"{file} is missing, truncated or damaged: {error}.", RESTORE) from None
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


def load_tokenizer(run: str | Path) -> Tokenizer:
    """Return the tokenizer of what `load` takes. An unfinished run has no model/ yet."""
    trained_in = run_of_checkpoint(run)
    if trained_in is None or trained_in.is_finished():
        return Tokenizer.saved_in(model_folder(trained_in.path if trained_in else run))
    tokenizer = tokenizer_of_run(trained_in, _config_of(trained_in))
    return tokenizer.for_data_version(trained_in.data_version(DATA_VERSION))


def _load_checkpoint(path: Path, run: RunFolder) -> tuple[ProteusForCausalLM, TokenizersBackend]:
    weights, tokenizer = weights_in(read_checkpoint(path)), load_tokenizer(path)
    settings = model_config(_config_of(run), tokenizer).to_dict() | {"kernel": "auto"}
    with torch.random.fork_rng([]):
        model = ProteusForCausalLM(ProteusConfig.from_dict(settings))
    try:
        model.load_state_dict(weights)
    except RuntimeError:
        raise UserError(
            f"The weights in {path} do not fit {run.config_file}.",
            "Put the checkpoint back into the run that wrote it.",
        ) from None
    return model.eval(), tokenizer.to_transformers(prompt_format=tokenizer.prompt_format)


def _config_of(run: RunFolder) -> TrainConfig:
    if "tokenizer" not in run.config():
        raise UserError(f"{run.path} is not a Proteus run.", "Give the out= of a `proteus train`.")
    return run.config_as(TrainConfig)


def model_folder(run: str | Path) -> Path:
    return RunFolder(run).final_model("config.json", "proteus")
