"""Qwen2-Audio: each sound as one 30 s window."""

from mmprep.chat.segments import Placeholder
from mmprep.models.family import Checkpoint, Family
from mmprep.models.parts.base import MediaPart
from mmprep.models.parts.markup import Markup
from mmprep.models.processors import windows


def _media(checkpoint: Checkpoint) -> dict[str, MediaPart]:
    processor = checkpoint.processor
    token, start, end = processor.audio_token, processor.audio_bos_token, processor.audio_eos_token
    audio = windows(
        processor.feature_extractor,
        Markup(token, separator=end + start),  # Further windows are further clips to the model.
        ("input_features", "feature_attention_mask", None),
        placeholder=Placeholder(token, start, end),
        max_windows=1,
        min_tokens=2,  # The model takes a lone token for one that is still to be expanded.
    )
    return {"audio": audio}


QWEN2_AUDIO = Family(
    "qwen2-audio",
    ("qwen2_audio",),
    _media,
    processors=("Qwen2AudioProcessor", "WhisperFeatureExtractor"),
)
