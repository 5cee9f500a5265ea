"""What one pack may hold."""

from dataclasses import dataclass
from typing import Literal, TypeVar

from mmprep.pack.binpack.best_fit import Ints
from mmprep.pack.settings import PackSettings
from mmprep.settings import flag

Measure = Literal["length", "documents", "media_items", "vision_patches", "media_cost"]
N = TypeVar("N", int, Ints)

_SETTINGS: dict[Measure, tuple[str, str]] = {
    "length": ("seq_len", "tokens"),
    "documents": ("documents_per_pack", "documents"),
    "media_items": ("media_per_pack", "media items"),
    "vision_patches": ("patches_per_pack", "vision patches"),
}


@dataclass(frozen=True)
class PackBudget:
    measure: Measure
    most: int

    def describe(self, amount: int) -> str:
        setting, unit = _SETTINGS[self.measure]
        return f"{amount} {unit} exceed {flag(setting)} {self.most}"


def pack_budgets(settings: PackSettings) -> list[PackBudget]:
    """Those that are set. The length comes first."""
    values = {measure: getattr(settings, name) for measure, (name, _) in _SETTINGS.items()}
    return [PackBudget(measure, most) for measure, most in values.items() if most]


def aligned(lengths: N, align: int) -> N:
    result: N = lengths + -lengths % align
    return result
