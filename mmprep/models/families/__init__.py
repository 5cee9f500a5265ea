"""The table of model families. Each is one file here, with all that is particular to it."""

from mmprep.models.families.audio_flamingo3 import AUDIO_FLAMINGO3
from mmprep.models.families.gemma import GEMMA3, GEMMA4
from mmprep.models.families.generic import GENERIC
from mmprep.models.families.idefics3 import IDEFICS3, SMOLVLM
from mmprep.models.families.internvl import INTERNVL
from mmprep.models.families.llava import LLAVA, LLAVA_ONEVISION
from mmprep.models.families.qwen2_audio import QWEN2_AUDIO
from mmprep.models.families.qwen_omni import QWEN2_5_OMNI, QWEN3_OMNI
from mmprep.models.families.qwen_vl import QWEN2_5_VL, QWEN2_VL, QWEN3_VL
from mmprep.models.families.whisper import WHISPER
from mmprep.models.family import Family
from mmprep.plugins import load_plugins

FAMILIES = (
    *(IDEFICS3, SMOLVLM, QWEN2_VL, QWEN2_5_VL, QWEN3_VL, INTERNVL, LLAVA, LLAVA_ONEVISION),
    *(AUDIO_FLAMINGO3, QWEN2_AUDIO, WHISPER, GEMMA3, GEMMA4, QWEN2_5_OMNI, QWEN3_OMNI),
)
TEXT = Family("text", spare_tokens={"gemma3_text": 1})  # Its last is <image_soft_token>.
"""Any language model without a vision or audio tower."""

ENTRY_POINTS = "mmprep.families"


def all_families(skip_broken: bool = False) -> list[Family]:
    """Those that other packages register come first, so that they can replace ours."""
    registered = load_plugins(ENTRY_POINTS, _is_family, "a Family", skip_broken=skip_broken)
    return [*registered, *FAMILIES]


def _is_family(value: object) -> bool:
    return isinstance(value, Family)


def family_named(name: str) -> Family:
    """That of a folder. If its package does not load here, one without hooks of its own."""
    families = (*all_families(skip_broken=True), TEXT, GENERIC)
    return next((family for family in families if family.name == name), Family(name))
