"""Audio Flamingo 3: sound as 30 s windows of mel frames."""

from mmprep.models.model import Checkpoint, Family, MediaPart
from mmprep.models.parts.markup import Markup
from mmprep.models.processors import windows


def _media(checkpoint: Checkpoint) -> dict[str, MediaPart]:
    processor, extractor = checkpoint.processor, checkpoint.processor.feature_extractor
    keys = "input_features", "input_features_mask", None
    most = int(processor.max_audio_len // extractor.chunk_length)
    return {"audio": windows(extractor, Markup(processor.audio_token), keys, max_windows=most)}


AUDIO_FLAMINGO3 = Family("audio-flamingo-3", ("audioflamingo3",), _media)
