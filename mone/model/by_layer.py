"""A typed `ModuleDict` whose keys are the indices of layers."""

from collections.abc import Iterator
from typing import Generic, TypeVar, cast

from torch import nn

Module = TypeVar("Module", bound=nn.Module)


class ByLayer(nn.ModuleDict, Generic[Module]):
    def __getitem__(self, index: int | str) -> Module:
        return cast(Module, super().__getitem__(str(index)))

    def __setitem__(self, index: int | str, module: nn.Module) -> None:
        super().__setitem__(str(index), module)

    def __contains__(self, index: int | str) -> bool:
        return super().__contains__(str(index))

    def indices(self) -> Iterator[int]:
        return map(int, self.keys())
