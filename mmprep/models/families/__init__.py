"""The table of model families."""

from importlib.metadata import entry_points

from mmprep.errors import SettingsError
from mmprep.models.families.audio_flamingo3 import AUDIO_FLAMINGO3
from mmprep.models.families.idefics3 import IDEFICS3, SMOLVLM
from mmprep.models.families.internvl import INTERNVL
from mmprep.models.families.llava import LLAVA, LLAVA_ONEVISION
from mmprep.models.families.qwen2_audio import QWEN2_AUDIO
from mmprep.models.families.qwen_vl import QWEN2_5_VL, QWEN2_VL, QWEN3_VL
from mmprep.models.model import Family

FAMILIES = (
    *(IDEFICS3, SMOLVLM, QWEN2_VL, QWEN2_5_VL, QWEN3_VL, INTERNVL, LLAVA, LLAVA_ONEVISION),
    *(AUDIO_FLAMINGO3, QWEN2_AUDIO),
)
TEXT = Family("text")
"""Any language model without a vision or audio tower."""
ENTRY_POINTS = "mmprep.families"


def all_families() -> list[Family]:
    """Those that other packages register come first, so that they can replace ours."""
    registered = []
    for entry in sorted(entry_points(group=ENTRY_POINTS), key=lambda entry: entry.name):
        try:
            family = entry.load()
            if not isinstance(family, Family):
                raise TypeError(f"it is a {type(family).__name__}, not a Family")
        except Exception as error:  # Another package's code can raise anything.
            raise SettingsError(
                f"the family {entry.name!r} that is registered as {entry.value} cannot be loaded "
                f"({error}); mend or uninstall its package"
            ) from None
        registered.append(family)
    return [*registered, *FAMILIES]
