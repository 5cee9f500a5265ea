"""The media parts of a model that is put together from a tokenizer and towers."""

import math
from dataclasses import replace
from typing import Any

import transformers
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from mmprep.chat.segments import Placeholder
from mmprep.errors import SettingsError
from mmprep.format.layouts import Patches, Tower
from mmprep.media.video.sampling import FrameRule
from mmprep.models import processors
from mmprep.models.families.qwen_vl import IMAGE_KEYS, VIDEO_KEYS
from mmprep.models.parts.base import MediaPart
from mmprep.models.parts.coordinates import POINT_MEMBERS, SAM_FRAMES
from mmprep.models.parts.frames import Frames
from mmprep.models.parts.markup import Markup
from mmprep.models.parts.patches import PatchedImage, PatchedVideo
from mmprep.models.parts.squares import Square
from mmprep.models.parts.tiles import TiledImage, TiledVideo, tiles_for
from mmprep.models.parts.tiling import DynamicTiling, MultiScaleTiling, Tiling
from mmprep.models.presets import TEMPLATE_MARKUP, Preset
from mmprep.models.pretrained import pretrained
from mmprep.models.settings import FOR_TOWERS, ModelSettings
from mmprep.settings import Inapplicable

_MAX_TILES = 12
_MAX_WINDOWS = 5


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
    return _patched(squares[0], markups) | media, inapplicable


def _tower(name: str) -> tuple[Square, bool]:
    """From NAME or NAME@SIZE. Also says whether it takes any size, as Qwen's does."""
    path, at, side = name.rpartition("@")
    path, size = (path, int(side)) if at and side.isdecimal() else (name, None)
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # SigLIP warns about its unused text side.
    try:
        config = pretrained(transformers.AutoConfig, path, "--vision-tower")
    finally:
        transformers.logging.set_verbosity(verbosity)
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
    layout = tiles_for(
        first,
        settings.tile_tokens or preset.tile_tokens or pooled,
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
    cut = Tiling()
    if mode == "tiles":
        cut = DynamicTiling(
            max_tiles=_MAX_TILES, thumbnail=settings.thumbnail, shared=preset.shares_tiles
        )
    elif mode == "s2":
        cut = MultiScaleTiling(max_tiles=_MAX_TILES, scales=_scales(settings.s2_scale, first.side))
    image, video = markups
    shared: dict[str, Any] = {"squares": tuple(squares), "points": settings.points}
    return {
        "image": TiledImage(image.placeholder(), layout, markup=image, cut=cut, **shared),
        "video": TiledVideo(video.placeholder(), layout, markup=video, frames=frames, **shared),
    }


def _scales(pixels: tuple[int, ...], side: int) -> tuple[int, ...]:
    if pixels and (pixels[0] != side or list(pixels) != sorted(set(pixels))):
        raise SettingsError(f"--s2-scale must ascend from the vision tower's size, {side}")
    return tuple(scale // side for scale in pixels) or (1, 2, 3)


def _patched(tower: Square, markups: tuple[Markup, Markup]) -> dict[str, MediaPart]:
    """As qwen-vl-utils and then Qwen2-VL's processor size them. Their bounds count tokens."""
    token = (2 * tower.patch_size) ** 2

    def shared(markup: Markup, keys: tuple[str, str]) -> dict[str, Any]:
        return {
            "placeholder": Placeholder(markup.filler, markup.start, markup.end),
            "layout": Patches(0, keys[0], tower.normalisation, tower.patch_size, 2, 2, keys[1]),
            "resample": tower.resample,
        }

    image = PatchedImage(
        **shared(markups[0], IMAGE_KEYS),
        first_pass=(4 * token, 16384 * token),
        min_pixels=4 * token,
        max_pixels=1280 * token,
    )
    video = PatchedVideo(
        **shared(markups[1], VIDEO_KEYS),
        min_pixels=128 * token,
        max_pixels=768 * token,
        video_pixels=115_200 * token,
        frames=Frames(FrameRule.of("qwen", group=2)),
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
        )
    if speech := extractor(settings.speech_tower, "--speech-tower", preset.speech_bands):
        media["speech"] = processors.windows(
            speech, Markup("<speech>"), keys("speech"), max_windows=1, one_window=True
        )
    return media
