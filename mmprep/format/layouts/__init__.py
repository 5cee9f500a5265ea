"""How stored tensors become a model's inputs. Each layout is one record, in a file of its own."""

from mmprep.errors import SettingsError
from mmprep.format.layouts.base import (
    DeviceMedia,
    HeatMap,
    Layout,
    Misshapen,
    Normalisation,
    Panel,
)
from mmprep.format.layouts.cross_attended import CrossAttended
from mmprep.format.layouts.features import Features
from mmprep.format.layouts.mel_frames import MelFrames
from mmprep.format.layouts.mel_windows import MelWindows
from mmprep.format.layouts.patch_sequences import PatchSequences
from mmprep.format.layouts.patches import OmniPatches, Patches
from mmprep.format.layouts.processed import Processed, ProcessedSound
from mmprep.format.layouts.tiles import Tiles, Tower

__all__ = [
    "LAYOUTS",
    "CrossAttended",
    "DeviceMedia",
    "Features",
    "HeatMap",
    "Layout",
    "MelFrames",
    "MelWindows",
    "Misshapen",
    "Normalisation",
    "OmniPatches",
    "Panel",
    "PatchSequences",
    "Patches",
    "Processed",
    "Tiles",
    "Tower",
    "layout_type",
]

_OURS: tuple[type[Layout], ...] = (
    *(Tiles, Patches, MelWindows, PatchSequences, OmniPatches, MelFrames),
    *(Processed, ProcessedSound, CrossAttended, Features),
)
LAYOUTS = {kind.tag(): kind for kind in _OURS}
ENTRY_POINTS = "mmprep.layouts"


def layout_type(tag: str) -> type[Layout]:
    """Ours, or one that an installed package registers. A manifest can name no other code."""
    if tag in LAYOUTS:
        return LAYOUTS[tag]
    from mmprep.plugins import load_plugins

    def is_layout(value: object) -> bool:
        return isinstance(value, type) and issubclass(value, Layout) and value.tag() == tag

    for kind in load_plugins(ENTRY_POINTS, is_layout, f"a Layout with the tag {tag!r}", tag):
        return kind  # type: ignore[no-any-return]
    raise SettingsError(
        f"the tensor layout {tag!r} is unknown; install the package that registers it under the "
        f"entry point {ENTRY_POINTS}, or upgrade mmprep"
    )
