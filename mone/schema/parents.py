"""What a run inherits from the model of `init_from`. `common.cli.inheritance` calls this."""

from pathlib import Path

from common.base.files import read_json
from common.config.values import Values, dotted
from mone.schema.model import TINY

# These shape the start or the loss of a training, and leave a trained model's answers alone.
OF_THE_TRAINING = (
    *("init", "calibration_samples", "standardize", "lookback", "copy_suppression"),
    *("start_rate", "start_momentum", "start_gate", "silence_filler"),
    *("sparsity", "sparsity_after", "addressing", "early_exit"),
)
TINY_SHAPE = {
    "hidden_size": "hidden_size",
    "num_hidden_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
}


def kept_keys(parent: Values, ours: Values) -> Values:
    """Return the parent's keys that set how its weights are used."""
    free = [f"memory.{name}" for name in OF_THE_TRAINING]
    kept = {k: v for k, v in parent.items() if k.startswith("memory.") and k not in free}
    # The parent's weights replace the start values, which not every layout can derive.
    is_derivable = parent.get("memory.own_adapters") and not parent.get("memory.key_lags")
    return kept if is_derivable else kept | {"memory.init": "random"}


def exported_keys(folder: Path) -> tuple[list[str], Values]:
    """Return the groups and the keys that an export records, or nothing for another folder."""
    saved = read_json(folder / "mone.json") if (folder / "mone.json").is_file() else {}
    if not saved.keys() >= {"method", "backbone", "memory", "data"}:
        return [], {}
    groups = ["method=lora"] * (saved["method"] == "lora")
    keys = {"memory": saved["memory"], "backbone.name": saved["backbone"]}
    if "source" in saved:
        keys["data"] = {"_target_": saved["source"]} | saved["data"]
    else:  # the first release, whose only built-in source is the default one
        keys |= dotted(saved["data"], "data.")
    if saved["backbone"] == TINY:
        home = folder if (folder / "backbone").is_dir() else folder.parent
        shape = read_json(home / "backbone/config.json")
        keys |= {f"backbone.{key}": shape.get(name) for key, name in TINY_SHAPE.items()}
        groups.append(f"backbone={TINY}")
    return groups, keys
