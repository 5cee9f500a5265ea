"""LLaVA, with one square for an image, and LLaVA-OneVision, with tiles and video."""

import math

from mmprep.errors import SettingsError
from mmprep.media.video.sampling import FrameRule
from mmprep.models.model import Checkpoint, Family, MediaPart
from mmprep.models.parts.frames import Frames
from mmprep.models.parts.markup import Markup
from mmprep.models.parts.tiles import TiledImage, TiledVideo, tiles_for
from mmprep.models.parts.tiling import AnyResTiling
from mmprep.models.processors import square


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


LLAVA = Family("llava", ("llava",), _llava, box_format="llava")
LLAVA_ONEVISION = Family("llava-onevision", ("llava_onevision",), _onevision)
