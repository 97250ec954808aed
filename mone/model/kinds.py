"""The built-in kinds of memory, and the choice among them."""

from common.base.plugins import call, find_subclass
from mone.model.adapters import Attention
from mone.model.kind import AttendedMemory, MemoryKind
from mone.model.memory import LayerMemory
from mone.model.slots.memory import Slots
from mone.model.variants import VariantMemory
from mone.schema.model import PAPER, SLOTS, MemoryKeys

KINDS: dict[str, type[MemoryKind]] = {PAPER: LayerMemory, SLOTS: Slots}


def build_memory(attention: Attention, settings: MemoryKeys) -> MemoryKind:
    """Return one layer's memory. Keys that no section declares go to a user's own class."""
    if settings.kind not in KINDS:
        kind = find_subclass("memory", settings.kind, KINDS, AttendedMemory)
        return call("memory", kind, settings.model_extra or {}, attention, settings)
    is_variant = settings.key_lags or settings.blocks > 1 or not settings.own_adapters
    return (VariantMemory if is_variant else KINDS[settings.kind])(attention, settings)
