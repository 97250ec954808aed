"""Opening a trained model."""

from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, TokenizersBackend

from common.base.checksums import DamagedError, load_checked
from common.base.files import read_json
from common.base.plugins import require_trusted, trusting_saved_names
from common.data.rules import DATA_VERSION
from common.data.tokenizer import Tokenizer, load_saved
from common.errors import UserError
from common.runs.checkpoints import read_checkpoint, weights_in
from common.runs.folder import RunFolder, run_of_checkpoint
from proteus.config import ProteusConfig, model_config
from proteus.model import ProteusForCausalLM
from proteus.pretrained.attaching import attach, masking_of
from proteus.pretrained.fla import load_fla
from proteus.pretrained.loading import empty_hybrid, hybrid_config, load_hybrid
from proteus.pretrained.trainable import Continued
from proteus.schema.fla import is_fla
from proteus.schema.pretrained import ATTACHED_TYPE, attached_record
from proteus.schema.training import TrainConfig
from proteus.tokenizer import tokenizer_of_run

RESTORE = "Copy the folder again. In a run, delete model/ and repeat its `proteus train` command."


def load(run: str | Path, trust_remote_code: bool = False) -> tuple[Any, TokenizersBackend]:
    """Return the float32 model and the tokenizer of a finished run, an export or a checkpoint.

    Unlike `from_pretrained`, it refuses weights that are incomplete or damaged. The model is a
    `ProteusForCausalLM`, also for a checkpoint of flash-linear-attention. If it was saved with
    Proteus attached, it has its original class and that schedule.

    Args:
        trust_remote_code: import the module of a mixer or schedule that the folder names.
    """
    if trained_in := run_of_checkpoint(run):
        with trusting_saved_names(trust_remote_code):
            return _load_checkpoint(Path(run).expanduser(), trained_in)
    folder = model_folder(run)
    settings = read_json(folder / "config.json")
    if is_fla(settings):
        return load_fla(folder), load_tokenizer(folder).to_transformers()
    if attached_record(settings) or settings.get("model_type") == ATTACHED_TYPE:
        with trusting_saved_names(trust_remote_code):
            return attach(load_hybrid(folder, hybrid_config(folder))), load_saved(folder)
    if settings.get("model_type") != ProteusConfig.model_type:
        raise UserError(
            f"{folder} holds a {settings.get('model_type')} model, not a Proteus one.",
            "Give the out= of a `proteus train` or `proteus export`. `train` and `eval` take other "
            "models as hf=.",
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
        folder = model_folder(trained_in.path if trained_in else run)
        if is_fla(read_json(folder / "config.json")):
            return Tokenizer.of_model(str(folder))
        return Tokenizer.saved_in(folder)
    tokenizer = tokenizer_of_run(trained_in, _config_of(trained_in))
    return tokenizer.for_data_version(trained_in.data_version(DATA_VERSION))


def stretch_horizon(model: PreTrainedModel, horizon: int) -> None:
    """Spread the openings of a loaded model's blocks over `horizon` positions."""
    if isinstance(model, ProteusForCausalLM):
        model.stretch_horizon(horizon)
    elif masking_of(model):
        attach(model, horizon=horizon)
    else:
        raise UserError(
            "This model has no schedule.",
            "Leave out schedule.horizon, or attach a schedule with schedule.blocks.",
        )


def _load_checkpoint(path: Path, run: RunFolder) -> tuple[PreTrainedModel, TokenizersBackend]:
    weights, tokenizer = weights_in(read_checkpoint(path)), load_tokenizer(path)
    with torch.random.fork_rng([]):
        trained = _untrained(run, tokenizer)
    try:
        trained.load_state_dict(weights)
    except RuntimeError:
        raise UserError(
            f"The weights in {path} do not fit {run.config_file}.",
            "Put the checkpoint back into the run that wrote it.",
        ) from None
    model = trained.model if isinstance(trained, Continued) else trained
    return model.eval(), tokenizer.to_transformers(prompt_format=tokenizer.prompt_format)


def _untrained(run: RunFolder, tokenizer: Tokenizer) -> ProteusForCausalLM | Continued:
    if (config := _config_of(run)).hf:
        require_trusted("schedule", config.schedule.name)
        return Continued(empty_hybrid(hybrid_config(run.backbone)), config, tokenizer.end_id)
    settings = model_config(config, tokenizer).to_dict() | {"kernel": "auto"}
    return ProteusForCausalLM(ProteusConfig.from_dict(settings))


def _config_of(run: RunFolder) -> TrainConfig:
    if "tokenizer" not in run.config():
        raise UserError(f"{run.path} is not a Proteus run.", "Give the out= of a `proteus train`.")
    return run.config_as(TrainConfig)


def model_folder(run: str | Path) -> Path:
    return RunFolder(run).final_model("config.json", "proteus")
