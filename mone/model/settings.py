"""The `memory` keys: everything that defines the trained parts."""

from dataclasses import dataclass

from common.base.schedule import Schedule
from common.errors import UserError, require_number
from mone.schema.model import MemoryKeys

_DERIVED: dict[str, int] = {"own_adapters": True, "standardize": False}
NEEDED_BY: dict[str, dict[str, int]] = {
    "backbone": _DERIVED,
    "answers": _DERIVED,
    "calibrated": {**_DERIVED, "blocks": 1},
    "random": {},
}


@dataclass(frozen=True)
class MemorySettings:
    """`MemoryKeys` says what each key does. A saved model that lacks one had its default."""

    segment: int = 512
    heads: int = 4
    layers: int | list[int] | None = None
    rank: int = 128
    alpha: float = 128.0
    read_while_writing: bool = True
    adapt_while_writing: bool = True
    momentum: bool = True
    renormalize: bool = True
    renormalize_output: bool = True
    local_positions: bool = True
    sparsity: float = 0.0
    sparsity_after: float = 0.3
    start_rate: float = 0.3
    start_momentum: float = 0.5
    start_gate: float = 1.0
    standardize: bool = False
    key_lags: list[int] | None = None
    blocks: int = 1
    horizon: int | None = None
    token_gate: bool = False
    rope: bool = False
    own_adapters: bool = False
    adapted_layers: list[int] | None = None
    init: str = "random"
    calibration_samples: int = 256
    lookback: bool = False
    addressing: float = 0.0
    early_exit: bool = False
    overlap: int = 0
    token_values: bool = False
    silence_filler: bool = True
    earlier_entries: bool = True
    copy_suppression: bool = False

    def __post_init__(self) -> None:
        MemoryKeys.check_values("memory.", **vars(self))
        if self.key_lags is not None and len(self.key_lags) != self.heads:
            raise UserError(
                f"memory.key_lags={self.key_lags} is not a list of {self.heads} numbers.",
                "Give one per head, or null.",
            )
        if self.overlap > (most := max(self.segment, 512)):
            raise UserError(
                f"memory.overlap={self.overlap} is more than the limit of {most} tokens.",
                "Use a smaller overlap, or a longer memory.segment.",
            )
        if self.read_while_writing and not self.adapt_while_writing:
            raise UserError(
                "A segment cannot read the memory without the adapters.",
                "Set memory.adapt_while_writing=true, or memory.read_while_writing=false.",
            )
        if self.key_lags and (self.addressing or self.init != "random"):
            raise UserError(
                "Lagged heads have no addresses to initialize or to train.",
                "Set memory.key_lags=null, or memory.init=random and memory.addressing=0.",
            )
        for key, value in NEEDED_BY[self.init].items():
            if getattr(self, key) != value:
                raise UserError(
                    f"memory.init={self.init} needs memory.{key}={str(value).lower()}.",
                    "Set that, or memory.init=random.",
                )
        for key in ("lookback", "early_exit", "copy_suppression"):
            if getattr(self, key) and self.init != "calibrated":
                raise UserError(f"memory.{key} needs memory.init=calibrated.", "Set that too.")

    def schedule(self) -> Schedule:
        """Return the block schedule, whose positions count segments."""
        return Schedule("uniform", self.blocks, self.horizon or self.blocks)

    def layer_indices(self, depth: int) -> list[int]:
        """Return the layers with a memory: all, the last `layers`, or those listed."""
        if not isinstance(self.layers, list):
            count = depth if self.layers is None else self.layers
            require_number("memory.layers", count, whole=True, at_least=1, at_most=depth)
            return list(range(depth - count, depth))
        for index in self.layers or [-1]:
            require_number("memory.layers", index, whole=True, at_least=0, at_most=depth - 1)
        return sorted(set(self.layers))

    def adapted_indices(self, depth: int) -> list[int]:
        """Return the layers whose attention has adapters."""
        if self.adapted_layers is None:
            return self.layer_indices(depth)
        for index in self.adapted_layers:
            require_number("memory.adapted_layers", index, whole=True, at_most=depth - 1)
        return sorted(set(self.adapted_layers))
