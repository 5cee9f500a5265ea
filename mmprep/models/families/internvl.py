"""InternVL: images as dynamic tiles, and video as numbered frames of one tile."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from mmprep.format.layouts.base import Comparison, PartSettings
from mmprep.format.model import ModelInfo
from mmprep.media.video.sampling import FrameRule
from mmprep.models.family import Checkpoint, Family, tile_comparisons
from mmprep.models.parts.base import MediaPart
from mmprep.models.parts.frames import Frames
from mmprep.models.parts.markup import Markup
from mmprep.models.parts.tiles import TiledImage, TiledVideo, tiles_for
from mmprep.models.parts.tiling import DynamicTiling
from mmprep.models.processors import set_sampling, square
from mmprep.models.settings import ModelSettings


def _media(checkpoint: Checkpoint) -> dict[str, MediaPart]:
    processor, tokens = checkpoint.processor, checkpoint.processor.image_seq_length
    images, videos = processor.image_processor, processor.video_processor
    tile = square(images, checkpoint.config.vision_config.patch_size[0])
    # One tower takes both, whatever size a checkpoint's video processor was saved with.
    frame = replace(square(videos, tile.patch_size), side=tile.side)
    markup = Markup(processor.image_token, processor.start_image_token, processor.end_image_token)
    numbered = replace(markup, separator="\n", label="Frame{}: ")
    rule = FrameRule.of("internvl", fps=videos.fps, max_frames=videos.num_frames)
    return {
        "image": TiledImage(
            markup.placeholder(),
            tiles_for(tile, tokens, form="flat"),
            squares=(tile,),
            markup=markup,
            cut=DynamicTiling(min_tiles=images.min_patches, max_tiles=images.max_patches),
        ),
        "video": TiledVideo(
            markup.placeholder(processor.video_token),
            tiles_for(frame, tokens, form="flat"),
            squares=(frame,),
            markup=numbered,
            frames=Frames(rule),
        ),
    }


def _size_arguments(kind: str, settings: PartSettings) -> dict[str, Any] | None:
    if kind != "image":
        return None
    return {"min_patches": settings["min_tiles"], "max_patches": settings["max_tiles"]}


def _export(info: ModelInfo, settings: ModelSettings, processor: Any) -> list[str]:
    videos = processor.video_processor
    return set_sampling(videos, info.processor["video"], "internvl", max_frames="num_frames")


def _check(info: ModelInfo, config: Any) -> Iterator[Comparison]:
    return tile_comparisons(info, config, lambda _, side: int(side * config.downsample_ratio) ** 2)


INTERNVL = Family(
    "internvl",
    ("internvl",),
    _media,
    box_format="internvl",
    size_arguments=_size_arguments,
    export=_export,
    check=_check,
    processors=("InternVLProcessor", "GotOcr2ImageProcessor", "InternVLVideoProcessor"),
)
