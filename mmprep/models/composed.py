"""The media parts of a model that is put together from a tokenizer and towers."""

import math
from dataclasses import replace
from typing import Any

import transformers
from msgspec import structs
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from mmprep.chat.segments import Placeholder
from mmprep.errors import SettingsError
from mmprep.format.layouts import Patches, Tower
from mmprep.media.video.sampling import FrameRule
from mmprep.models import processors
from mmprep.models.families.qwen_vl import IMAGE_KEYS, QWEN2_5_VL, VIDEO_KEYS
from mmprep.models.parts.base import MediaPart
from mmprep.models.parts.coordinates import POINT_MEMBERS, SAM_FRAMES
from mmprep.models.parts.frames import Frames
from mmprep.models.parts.markup import Markup
from mmprep.models.parts.patches import PatchedImage, PatchedVideo
from mmprep.models.parts.squares import Square
from mmprep.models.parts.tiles import TiledImage, TiledVideo, tiles_for
from mmprep.models.parts.tiling import DynamicTiling, MultiScaleTiling
from mmprep.models.presets import TEMPLATE_MARKUP, Preset
from mmprep.models.pretrained import pretrained
from mmprep.models.settings import FOR_TOWERS, ModelSettings
from mmprep.settings import Inapplicable

_MAX_TILES = 12
_MAX_WINDOWS = 5


class _ConfigFile:
    """Unlike AutoConfig, it takes a model with code of its own, or a folder without the file."""

    @staticmethod
    def from_pretrained(name: str, **options: Any) -> Any:
        return transformers.PreTrainedConfig.get_config_dict(name, **options)[0]


def for_checkpoint(preset: Preset, name: str, settings: ModelSettings) -> Preset:
    """Qwen2.5-VL takes the patches of Qwen2-VL, but counts time and writes boxes otherwise."""
    if not (settings.vision_tower or (settings.image_mode or preset.image_mode) == "smart"):
        return preset
    if settings.vision_tower:
        config = _tower_config(_path_and_size(settings.vision_tower[0])[0]).to_dict()
    else:
        config = pretrained(_ConfigFile, name)
    if config.get("model_type") not in QWEN2_5_VL.model_types:
        return preset
    rate = config.get("vision_config", {}).get("tokens_per_second", 2)
    boxes = preset.box_format and QWEN2_5_VL.box_format
    return replace(preset, tokens_per_second=rate, box_format=boxes)


def composed_media(
    settings: ModelSettings, preset: Preset
) -> tuple[dict[str, MediaPart], Inapplicable]:
    media = _sounds(settings, preset)
    if not (settings.vision_tower or preset.towers):
        return media, dict.fromkeys(FOR_TOWERS, "a model without a --vision-tower")
    towers = [_tower(name) for name in settings.vision_tower]
    squares = [square for square, _ in towers] or list(preset.towers)
    mode = settings.image_mode or preset.image_mode or "own"
    if mode == "own" and any(takes_patches for _, takes_patches in towers):
        mode = "smart"
    markups = TEMPLATE_MARKUP.get(
        settings.template or preset.template, (preset.image, preset.video)
    )
    inapplicable = {
        name: f"--image-mode {mode}; it is for {needs}"
        for name, needs in (("thumbnail", "tiles"), ("s2_scale", "s2"))
        if mode != needs
    }
    if mode != "smart":
        frames = Frames(FrameRule.of(preset.sampling))
        return _tiled(squares, mode, markups, frames, settings, preset) | media, inapplicable
    inapplicable |= dict.fromkeys(["tile_tokens", "sam_frames", "points"], "--image-mode smart")
    if len(squares) > 1:
        raise SettingsError("--image-mode smart takes one --vision-tower; give no more")
    return _patched(squares[0], markups, preset.tokens_per_second) | media, inapplicable


def _path_and_size(tower: str) -> tuple[str, int | None]:
    """From NAME or NAME@SIZE."""
    path, at, side = tower.rpartition("@")
    return (path, int(side)) if at and side.isdecimal() else (tower, None)


def _tower_config(path: str) -> Any:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # SigLIP warns about its unused text side.
    try:
        return pretrained(transformers.AutoConfig, path, "--vision-tower")
    finally:
        transformers.logging.set_verbosity(verbosity)


def _tower(name: str) -> tuple[Square, bool]:
    """Also says whether it takes any size, as Qwen's does."""
    path, size = _path_and_size(name)
    config = _tower_config(path)
    processor = pretrained(AutoImageProcessor, path, "--vision-tower")
    patch = getattr(getattr(config, "vision_config", config), "patch_size", None)
    patch = patch[0] if isinstance(patch, list | tuple) else patch
    if not patch or (size is not None and size < patch):
        raise SettingsError(
            f"--vision-tower {name} needs a `patch_size` in its config.json, and a size above it"
        )
    if hasattr(processor, "merge_size"):
        rule, resample = processors.normalisation(processor), processors.resampling(processor)
        return Square(size or 32 * patch, patch, rule, resample), True
    square = processors.square(processor, patch)
    if size:
        square = replace(square, side=size, crop_from=square.crop_from and size)
    return square, False


def _tiled(
    squares: list[Square],
    mode: str,
    markups: tuple[Markup, Markup],
    frames: Frames,
    settings: ModelSettings,
    preset: Preset,
) -> dict[str, MediaPart]:
    if mode != "own":
        squares = [replace(square, pad=mode == "pad", crop_from=None) for square in squares]
    first, *others = squares = [replace(s, resample=preset.resample or s.resample) for s in squares]
    pooled = math.ceil(first.side // first.patch_size / preset.pool) ** 2
    features = settings.tile_tokens or preset.tile_tokens or pooled
    layout = tiles_for(
        first,
        features + preset.end_tokens,
        form="flat",
        towers=tuple(
            Tower(f"pixels{number}", f"pixel_values_{number}", square.normalisation, square.side)
            for number, square in enumerate(others, 2)
        ),
        sizes_key="image_sizes",
        counts_key="num_image_tiles",
        grids_key="block_sizes" if mode == "s2" else None,
        flags_key=preset.flags_key,
        listed=(SAM_FRAMES,) * settings.sam_frames + POINT_MEMBERS * bool(settings.points),
    )
    image_markup, video_markup = markups
    shared: dict[str, Any] = {"squares": tuple(squares), "points": settings.points}
    image = TiledImage(image_markup.placeholder(), layout, markup=image_markup, **shared)
    video = TiledVideo(
        video_markup.placeholder(), layout, markup=video_markup, frames=frames, **shared
    )
    if mode == "tiles":
        cut = DynamicTiling(
            max_tiles=_MAX_TILES, thumbnail=settings.thumbnail, shared=preset.shares_tiles
        )
        image = replace(image, cut=cut, after_tile=preset.after_tile)
    elif mode == "s2":  # All of an image's tiles share one placeholder.
        image = replace(
            image,
            cut=MultiScaleTiling(
                max_tiles=_MAX_TILES, scales=_scales(settings.s2_scale, first.side)
            ),
            layout=structs.replace(layout, tokens_per_tile=features),
            extra_tokens=preset.end_tokens,
        )
    if preset.pads_frames and mode in ("tiles", "s2"):
        video = replace(video, squares=tuple(replace(square, pad=True) for square in squares))
    return {"image": image, "video": video}


def _scales(pixels: tuple[int, ...], side: int) -> tuple[int, ...]:
    if pixels and (pixels[0] != side or list(pixels) != sorted(set(pixels))):
        raise SettingsError(f"--s2-scale must ascend from the vision tower's size, {side}")
    return tuple(scale // side for scale in pixels) or (1, 2, 3)


def _patched(
    tower: Square, markups: tuple[Markup, Markup], tokens_per_second: float | None
) -> dict[str, MediaPart]:
    """As qwen-vl-utils and then Qwen2-VL's processor size them. Their bounds count tokens."""
    token, timed = (2 * tower.patch_size) ** 2, tokens_per_second is not None

    def shared(markup: Markup, keys: tuple[str, str], **more: Any) -> dict[str, Any]:
        return {
            "placeholder": Placeholder(markup.filler, markup.start, markup.end),
            "layout": Patches(
                0, keys[0], tower.normalisation, tower.patch_size, 2, 2, keys[1], **more
            ),
            "resample": tower.resample,
        }

    image = PatchedImage(
        **shared(markups[0], IMAGE_KEYS),
        first_pass=(4 * token, 16384 * token),
        min_pixels=4 * token,
        max_pixels=1280 * token,
    )
    video = PatchedVideo(
        **shared(markups[1], VIDEO_KEYS, seconds_key="second_per_grid_ts" if timed else None),
        min_pixels=128 * token,
        max_pixels=768 * token,
        video_pixels=115_200 * token,
        frames=Frames(FrameRule.of("qwen", group=2)),
        tokens_per_second=tokens_per_second,
        lists_as=image,
    )
    return {"image": image, "video": video}


def _sounds(settings: ModelSettings, preset: Preset) -> dict[str, MediaPart]:
    def extractor(name: str | None, flag: str, bands: int | None) -> Any:
        if name:
            return pretrained(transformers.AutoFeatureExtractor, name, flag)
        return bands and transformers.WhisperFeatureExtractor(feature_size=bands)

    def keys(name: str) -> tuple[str, str, str]:
        return f"{name}_features", f"{name}_features_mask", f"{name}_embedding_mask"

    media: dict[str, MediaPart] = {}
    if sound := extractor(settings.audio_tower, "--audio-tower", preset.sound_bands):
        media["audio"] = processors.windows(
            sound,
            preset.sound,
            keys("input"),
            max_windows=_MAX_WINDOWS,
            token_step=preset.token_step,
            numbered=preset.numbered_sound,
        )
    if speech := extractor(settings.speech_tower, "--speech-tower", preset.speech_bands):
        media["speech"] = processors.windows(
            speech, Markup("<speech>"), keys("speech"), max_windows=1, one_window=True
        )
    return media
