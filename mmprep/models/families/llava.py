"""LLaVA, with one square for an image, and LLaVA-OneVision, with tiles and video."""

import math
from collections.abc import Iterator
from typing import Any

from mmprep.errors import SettingsError
from mmprep.format.layouts.base import Comparison
from mmprep.format.model import ModelInfo
from mmprep.media.video.sampling import FrameRule
from mmprep.models.family import Checkpoint, Family, tile_comparisons
from mmprep.models.parts.base import MediaPart
from mmprep.models.parts.frames import Frames
from mmprep.models.parts.markup import Markup
from mmprep.models.parts.tiles import TiledImage, TiledVideo, tiles_for
from mmprep.models.parts.tiling import AnyResTiling
from mmprep.models.processors import set_sampling, square
from mmprep.models.settings import ModelSettings

_CLASS_TOKENS = {"clip_vision_model": 1, "siglip_vision_model": 0}


def _llava(checkpoint: Checkpoint) -> dict[str, MediaPart]:
    processor = checkpoint.processor
    if not getattr(processor, "patch_size", None) or not hasattr(
        processor, "num_additional_image_tokens"
    ):
        raise SettingsError(
            "--model needs a LlavaProcessor with `patch_size`, `num_additional_image_tokens` and "
            "`vision_feature_select_strategy`; save one into a copy of the checkpoint"
        )
    tile, markup = (
        square(processor.image_processor, processor.patch_size),
        Markup(processor.image_token),
    )
    tokens = tile.patches + processor.num_additional_image_tokens
    tokens -= processor.vision_feature_select_strategy == "default"  # It drops the class token.
    layout = tiles_for(tile, tokens, form="flat")
    return {"image": TiledImage(markup.placeholder(), layout, squares=(tile,), markup=markup)}


def _onevision(checkpoint: Checkpoint) -> dict[str, MediaPart]:
    processor, tokens = checkpoint.processor, checkpoint.processor.num_image_tokens
    images, videos = processor.image_processor, processor.video_processor
    patch_size = checkpoint.config.vision_config.patch_size
    tile, frame = square(images, patch_size), square(videos, patch_size)
    image, video = Markup(processor.image_token), Markup(processor.video_token)
    canvases = tuple((height, width) for height, width in images.image_grid_pinpoints)
    cut = AnyResTiling(
        canvases=canvases,
        max_tiles=max(map(math.prod, canvases)) // tile.side**2,
        feature_tiles=int(processor.vision_aspect_ratio.removeprefix("anyres_max_")),
    )
    keys = {"sizes_key": "image_sizes", "documents_key": "batch_num_images"}
    pooled = math.ceil(math.isqrt(tokens) / 2) ** 2
    return {
        "image": TiledImage(
            image.placeholder(),
            tiles_for(tile, tokens, form="flat", **keys),
            squares=(tile,),
            markup=image,
            cut=cut,
            extra_tokens=-(processor.vision_feature_select_strategy == "default"),
        ),
        "video": TiledVideo(
            video.placeholder(),
            tiles_for(frame, pooled, "pixel_values_videos", form="videos"),
            squares=(frame,),
            markup=video,
            frames=Frames(FrameRule.of("onevision", max_frames=videos.num_frames), exact=True),
            extra_tokens=1,
        ),
    }


def _check_llava(info: ModelInfo, config: Any) -> Iterator[Comparison]:
    def tokens(kind: str, side: int) -> int | None:
        if (more := _CLASS_TOKENS.get(config.vision_config.model_type)) is None:
            return None
        return side**2 + more - int(config.vision_feature_select_strategy == "default")

    return tile_comparisons(info, config, tokens)


def _check_onevision(info: ModelInfo, config: Any) -> Iterator[Comparison]:
    def tokens(kind: str, side: int) -> int:
        return (math.ceil(side / 2) if kind == "video" else side) ** 2

    return tile_comparisons(info, config, tokens)


def _export_onevision(info: ModelInfo, settings: ModelSettings, processor: Any) -> list[str]:
    videos = processor.video_processor
    return set_sampling(videos, info.processor["video"], "onevision", max_frames="num_frames")


def _reference_onevision(media: dict[str, Any]) -> dict[str, Any]:
    """Its processor counts a sample's images only if they come in a list of their own."""
    return media | {"images": [media["images"]]} if "images" in media else media


LLAVA = Family(
    "llava",
    ("llava",),
    _llava,
    box_format="llava",
    check=_check_llava,
    processors=(
        "LlavaProcessor",
        "CLIPImageProcessor",
        "LlavaImageProcessor",
        "SiglipImageProcessor",
    ),
)
LLAVA_ONEVISION = Family(
    "llava-onevision",
    ("llava_onevision",),
    _onevision,
    export=_export_onevision,
    check=_check_onevision,
    reference=_reference_onevision,
    processors=(
        "LlavaOnevisionProcessor",
        "LlavaOnevisionImageProcessor",
        "LlavaOnevisionVideoProcessor",
    ),
)
