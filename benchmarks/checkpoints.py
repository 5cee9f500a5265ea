"""Checkpoints whose processors have transformers' default budgets."""

import transformers

from tests.support import tiny
from tests.support.checkpoints import BUILDERS, StandIn

_DEFAULTS = {
    "pixtral": ("mistral3", "PixtralImageProcessor", {}),
    "gemma3": ("gemma3", "Gemma3ImageProcessor", {"size": {"height": 896, "width": 896}}),
    "gemma4": ("gemma4", "Gemma4ImageProcessor", {}),
}


def build(name: str, folder: str) -> None:
    """Only `encode` runs on them, so the tiny model need not fit the processor."""
    if name in BUILDERS:
        StandIn(name, folder)
        return
    model_type, images, options = _DEFAULTS[name]
    tiny.build(model_type, folder)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    processor.image_processor = getattr(transformers, images)(**options)
    if name == "pixtral":
        processor.patch_size, processor.spatial_merge_size = 16, 1
    processor.save_pretrained(folder)
