"""Audio Flamingo 3: sound as 30 s windows of mel frames."""

from typing import Any

from mmprep.format.model import ModelInfo
from mmprep.models.family import Checkpoint, Family
from mmprep.models.parts.base import MediaPart
from mmprep.models.parts.markup import Markup
from mmprep.models.processors import windows
from mmprep.models.settings import ModelSettings


def _media(checkpoint: Checkpoint) -> dict[str, MediaPart]:
    processor, extractor = checkpoint.processor, checkpoint.processor.feature_extractor
    keys = "input_features", "input_features_mask", None
    most = int(processor.max_audio_len // extractor.chunk_length)
    return {"audio": windows(extractor, Markup(processor.audio_token), keys, max_windows=most)}


def _export(info: ModelInfo, settings: ModelSettings, processor: Any) -> list[str]:
    seconds = processor.feature_extractor.chunk_length
    processor.max_audio_len = seconds * info.processor["audio"]["max_windows"]
    return ["max_windows"]


AUDIO_FLAMINGO3 = Family(
    "audio-flamingo-3",
    ("audioflamingo3",),
    _media,
    export=_export,
    processors=("AudioFlamingo3Processor", "WhisperFeatureExtractor"),
)
