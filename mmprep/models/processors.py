"""Reading and writing the settings that transformers' processors share."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmprep.errors import SettingsError
from mmprep.format.layouts import MelWindows, Normalisation, Patches
from mmprep.format.layouts.base import PartSettings
from mmprep.models.parts.markup import Markup
from mmprep.models.parts.squares import Square
from mmprep.models.parts.windows import WindowedAudio

_RESAMPLING = {1: "lanczos", 2: "bilinear", 3: "bicubic"}  # By Pillow's number for the filter.


def normalisation(processor: Any) -> Normalisation:
    def per_channel(value: Any) -> tuple[float, ...]:
        return (float(value),) * 3 if isinstance(value, int | float) else tuple(map(float, value))

    scale = float(processor.rescale_factor) if processor.do_rescale else 1.0
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    return Normalisation(scale, per_channel(mean), per_channel(std))


def resampling(processor: Any) -> str:
    """The name of the filter that the processor resizes with."""
    name = _RESAMPLING.get(processor.resample)
    if name is None or not processor.do_resize:
        raise SettingsError(
            f"the checkpoint's {type(processor).__name__} must resize with a Lanczos, bilinear or "
            "bicubic filter; set `do_resize` and `resample` in a copy of it"
        )
    return name


def square(processor: Any, patch_size: int) -> Square:
    """What a CLIP-like processor does: pad or not, resize, and crop or not."""
    size, crop = processor.size, getattr(processor, "do_center_crop", None) and processor.crop_size
    resized = size.get("shortest_edge") or (size.get("height"), size.get("width"))
    final = (crop["height"], crop["width"]) if crop else resized
    pad = type(processor).__name__.startswith("LlavaImage") and bool(processor.do_pad)
    if pad and isinstance(final, int):
        final = final, final
    if isinstance(final, int) or not final[0] or final[0] != final[1] or size.get("longest_edge"):
        raise SettingsError(
            f"the checkpoint's {type(processor).__name__} gives no square of a fixed size; "
            "set its `size` or `crop_size` in a copy of it"
        )
    rule, resample = normalisation(processor), resampling(processor)
    return Square(final[0], patch_size, rule, resample, pad, crop_from=resized if crop else None)


def patches(processor: Any, values_key: str, grid_key: str, **more: Any) -> Patches:
    sizes = processor.patch_size, processor.temporal_patch_size, processor.merge_size
    return Patches(0, values_key, normalisation(processor), *sizes, grid_key, **more)


def mel_filters(extractor: Any) -> NDArray[np.float32]:
    """[bands, FFT size / 2 + 1]"""
    return np.ascontiguousarray(extractor.mel_filters.T, np.float32)


def windows(
    extractor: Any, markup: Markup, keys: tuple[str, str, str | None], **more: Any
) -> WindowedAudio:
    """From a Whisper feature extractor. `keys` name the features and their one or two masks."""
    if not hasattr(extractor, "nb_max_frames") or extractor.dither or extractor.padding_value:
        raise SettingsError(
            f"the checkpoint's {type(extractor).__name__} must be a WhisperFeatureExtractor "
            "with `dither` and `padding_value` of 0; use another, or set them in a copy of it"
        )
    layout = MelWindows(0, keys[0], extractor.feature_size, extractor.nb_max_frames, *keys[1:])
    return WindowedAudio(
        more.pop("placeholder", markup.placeholder()),
        layout,
        markup=markup,
        rate=extractor.sampling_rate,
        hop=extractor.hop_length,
        filters=mel_filters(extractor),
        **more,
    )


def set_options(processor: Any, values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        setattr(processor, name, type(processor.size)(**value) if name == "size" else value)


def set_sampling(videos: Any, settings: PartSettings, method: str, **names: str) -> list[str]:
    """Has a video processor sample frames. Gives the budgets that it then obeys.

    `method` is the rule that it has, and `names` are its own names for the budgets.
    """
    values = {theirs: settings[ours] for ours, theirs in names.items() if ours in settings}
    set_options(videos, {"do_sample_frames": True, "num_frames": None} | values)
    return ["frame_sampling", *names] if settings["method"] == method else []
