"""What a run inherits from the model of `init_from`. `common.cli.inheritance` calls this."""

from pathlib import Path

from common.base.files import read_json
from common.config.values import Values
from common.errors import UserError
from common.runs import upgrade
from mone.schema.model import PAPER, TINY

TINY_SHAPE = {
    "hidden_size": "hidden_size",
    "num_hidden_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
}


def kept_keys(parent: Values, ours: Values) -> Values:
    """Return the parent's keys that set how its weights are used."""
    theirs, wanted = (keys.get("memory.kind", PAPER) for keys in (parent, ours))
    if theirs != wanted:
        raise UserError(
            f"The model of init_from has memory.kind={theirs}, and this command has {wanted}.",
            "Give the recipe that trained it, which its README.md or config.yaml shows.",
        )
    kept = {key: value for key, value in parent.items() if key.startswith("memory.")}
    if parent.get("init.name") == "fitted":  # whose weights no optimizer may move
        return kept | {"init.name": "fitted"}
    # The parent's weights replace the initial ones, which not every layout can derive.
    is_derivable = parent.get("memory.own_adapters") and not parent.get("memory.key_lags")
    return kept if is_derivable else kept | {"init.name": "random"}


def exported_keys(folder: Path) -> tuple[list[str], Values]:
    """Return the groups and the keys that an export records, or nothing for another folder."""
    saved = read_json(folder / "mone.json") if (folder / "mone.json").is_file() else {}
    if not saved.keys() >= {"method", "backbone", "memory", "data"}:
        return [], {}
    saved = upgrade.mone_model(saved)
    groups = ["method=lora"] * (saved["method"] == "lora")
    data = {"_target_": saved["source"]} | saved["data"]
    keys = {"memory": saved["memory"], "backbone.name": saved["backbone"], "data": data}
    if saved.get("init") == "fitted":
        keys["init.name"] = "fitted"
    if saved["backbone"] == TINY:
        home = folder if (folder / "backbone").is_dir() else folder.parent
        shape = read_json(home / "backbone/config.json")
        keys |= {f"backbone.{key}": shape.get(name) for key, name in TINY_SHAPE.items()}
        groups.append(f"backbone={TINY}")
    return groups, keys
