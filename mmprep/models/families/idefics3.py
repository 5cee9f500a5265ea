"""Idefics3 and SmolVLM: images as tiles, and for SmolVLM2 video as frames with their times."""

import math
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from num2words import num2words  # type: ignore[import-untyped]

from mmprep.format.layouts.base import Comparison, PartSettings
from mmprep.format.model import ModelInfo
from mmprep.media.video import VideoHeader
from mmprep.media.video.sampling import FrameRule
from mmprep.models.family import Checkpoint, Family, Incomparable, tile_comparisons
from mmprep.models.parts.base import MediaPart
from mmprep.models.parts.frames import Frames
from mmprep.models.parts.markup import Markup
from mmprep.models.parts.squares import Square
from mmprep.models.parts.tiles import TiledImage, TiledVideo, tiles_for
from mmprep.models.parts.tiling import Grid, LongEdgeTiling
from mmprep.models.processors import normalisation, resampling, set_sampling
from mmprep.models.settings import ModelSettings

_IMAGE = "<image>"
_EDGE = "<fake_token_around_image>"
_OVERVIEW = f"{_EDGE}<global-img>{_IMAGE}{_EDGE}"
_MARKUP = Markup(_IMAGE, separator="")
_UNNEEDED = ("pixel_attention_mask",)
"""Every tile is whole, which is what the model takes it to be."""


def _image_prompt(grid: Grid) -> str:
    lines = [
        "".join(f"{_EDGE}<row_{row + 1}_col_{column + 1}>{_IMAGE}" for column in range(grid[1]))
        for row in range(grid[0])
    ]
    return ("\n".join(lines) + "\n\n" if lines else "") + _OVERVIEW


def _video_prompt(header: VideoHeader) -> str:
    times = [divmod(int(header.timeline.prompt_seconds(index)), 60) for index in header.indices]
    frames = "".join(f"\nFrame from {m:02d}:{s:02d}:{_OVERVIEW}" for m, s in times)
    return (
        f"You are provided the following series of {num2words(len(times))} frames from a "
        f"{timedelta(seconds=int(header.timeline.duration))} [H:MM:SS] video.\n{frames}\n\n"
    )


def _square(checkpoint: Checkpoint, source: Any, long_edge: int | None = None) -> Square:
    side = checkpoint.processor.image_processor.max_image_size["longest_edge"]
    patch_size = checkpoint.config.vision_config.patch_size
    return Square(side, patch_size, normalisation(source), resampling(source), long_edge=long_edge)


def _images(checkpoint: Checkpoint) -> dict[str, MediaPart]:
    images = checkpoint.processor.image_processor
    square, long_edge = _square(checkpoint, images), images.size["longest_edge"]
    cut = LongEdgeTiling(
        long_edge=long_edge,
        split=bool(images.do_image_splitting),
        max_tiles=math.ceil(long_edge / square.side) ** 2,
    )
    layout = tiles_for(square, checkpoint.processor.image_seq_len)
    shared: dict[str, Any] = {"squares": (square,), "markup": _MARKUP, "prompt": _image_prompt}
    return {"image": TiledImage(_MARKUP.placeholder(), layout, cut=cut, **shared)}


def _images_and_videos(checkpoint: Checkpoint) -> dict[str, MediaPart]:
    processor, videos = checkpoint.processor, checkpoint.processor.video_processor
    square = _square(checkpoint, videos, min(4096, videos.size["longest_edge"]))
    video = TiledVideo(
        _MARKUP.placeholder(processor.video_token),
        tiles_for(square, processor.image_seq_len),
        squares=(square,),
        markup=_MARKUP,
        prompt=_video_prompt,
        frames=Frames(FrameRule.of("smolvlm", fps=videos.fps, max_frames=videos.num_frames)),
    )
    return {**_images(checkpoint), "video": video}


def _video_template() -> str:
    from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE

    return str(DEFAULT_CHAT_TEMPLATE)


def _size_arguments(kind: str, settings: PartSettings) -> dict[str, Any] | None:
    if kind != "image":
        return None
    return {
        "size": {"longest_edge": settings["long_edge"]},
        "do_image_splitting": settings["split"],
    }


def _export(info: ModelInfo, settings: ModelSettings, processor: Any) -> list[str]:
    videos = processor.video_processor
    vars(videos).pop("video_sampling", None)  # An older copy of the settings, which would win.
    return set_sampling(
        videos, info.processor["video"], "smolvlm", fps="fps", max_frames="num_frames"
    )


def _check(info: ModelInfo, config: Any) -> Iterator[Comparison]:
    return tile_comparisons(info, config, lambda _, side: int(side**2 // config.scale_factor**2))


def _reference(media: dict[str, Any]) -> dict[str, Any]:
    if media.keys() >= {"images", "videos"}:
        raise Incomparable("SmolVLM's processor loses the images of a sample with a video")
    return media


IDEFICS3 = Family(
    "idefics3",
    ("idefics3",),
    _images,
    size_arguments=_size_arguments,
    check=_check,
    spare_tokens={"idefics3": 1},  # Its processor adds one to granite-docling's.
    unneeded=_UNNEEDED,
    processors=("Idefics3Processor", "Idefics3ImageProcessor"),
)
SMOLVLM = Family(
    "smolvlm",
    ("smolvlm",),
    _images_and_videos,
    video_template=_video_template,
    size_arguments=_size_arguments,
    export=_export,
    check=_check,
    reference=_reference,
    unneeded=_UNNEEDED,
)
