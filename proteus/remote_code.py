"""The few lines with which `trust_remote_code=True` finds this package."""

from pathlib import Path

MODULE = "modeling_proteus"
AUTO_MAP = {
    "AutoConfig": f"{MODULE}.ProteusConfig",
    "AutoModel": f"{MODULE}.ProteusModel",
    "AutoModelForCausalLM": f"{MODULE}.ProteusForCausalLM",
}
SOURCE = '''\
"""The model's code is in the proteus-mone package, which must be installed."""

from proteus import ProteusConfig, ProteusForCausalLM, ProteusModel

__all__ = ["ProteusConfig", "ProteusForCausalLM", "ProteusModel"]
'''


def write_remote_code(folder: Path) -> None:
    (folder / f"{MODULE}.py").write_text(SOURCE, encoding="utf-8")
