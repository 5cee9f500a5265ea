"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: dynamic patches, video and M-RoPE."""

from functools import partial
from typing import Any

from mmprep.chat.segments import Placeholder
from mmprep.format.layouts.base import PartSettings
from mmprep.format.model import ModelInfo
from mmprep.media.video.sampling import FrameRule
from mmprep.models.family import Checkpoint, Family
from mmprep.models.parts.base import MediaPart
from mmprep.models.parts.frames import Frames
from mmprep.models.parts.patches import PatchedImage, PatchedVideo, TimestampedVideo
from mmprep.models.processors import patches, resampling, set_options, set_sampling
from mmprep.models.settings import ModelSettings

MARKERS = "<|vision_start|>", "<|vision_end|>"
IMAGE_KEYS = "pixel_values", "image_grid_thw"
VIDEO_KEYS = "pixel_values_videos", "video_grid_thw"
_QWEN2_PARTS = "Qwen2VLImageProcessor", "Qwen2VLVideoProcessor"
_RATE = {"fps": "fps", "min_frames": "min_frames", "max_frames": "max_frames"}


def _bounds(source: Any) -> tuple[int, int]:
    return source.size["shortest_edge"], source.size["longest_edge"]


def image_of(processor: Any, markers: tuple[str, str] = MARKERS) -> PatchedImage:
    images = processor.image_processor
    least, most = _bounds(images)
    return PatchedImage(
        Placeholder(processor.image_token, *markers),
        patches(images, *IMAGE_KEYS),
        min_pixels=least,
        max_pixels=most,
        resample=resampling(images),
    )


def frames_of(videos: Any, method: str) -> Frames:
    rule = FrameRule.of(
        method,
        fps=videos.fps,
        min_frames=videos.num_frames or videos.min_frames,
        max_frames=videos.num_frames or videos.max_frames,
        group=videos.temporal_patch_size,
    )
    return Frames(rule)


def _token_cap(videos: Any) -> int | None:
    """In pixels. Qwen2's processors apply it to a video, and Qwen3's to a frame."""
    if not getattr(videos, "cap_pixels_per_frame", False):
        return None
    return int(videos.max_video_tokens * (videos.patch_size * videos.merge_size) ** 2)


def _qwen2(checkpoint: Checkpoint, timed: bool) -> dict[str, MediaPart]:
    processor, videos = checkpoint.processor, checkpoint.processor.video_processor
    (least, most), cap = _bounds(videos), _token_cap(videos)
    video = PatchedVideo(
        Placeholder(processor.video_token, *MARKERS),
        patches(videos, *VIDEO_KEYS, seconds_key="second_per_grid_ts" if timed else None),
        min_pixels=least,
        max_pixels=most,
        resample=resampling(videos),
        # Their processors expect frames that qwen-vl-utils has sampled.
        frames=frames_of(videos, "qwen"),
        video_pixels=cap and int(cap * 0.9),
        tokens_per_second=checkpoint.config.vision_config.tokens_per_second if timed else None,
    )
    return {"image": image_of(processor), "video": video}


def _qwen3(checkpoint: Checkpoint) -> dict[str, MediaPart]:
    processor, videos = checkpoint.processor, checkpoint.processor.video_processor
    video = TimestampedVideo(
        Placeholder(processor.video_token, *MARKERS, keeps_markers=False),
        patches(videos, *VIDEO_KEYS),
        resample=resampling(videos),
        frames=frames_of(videos, "qwen3"),
        volume=_bounds(videos),
        frame_cap=_token_cap(videos),
    )
    return {"image": image_of(processor), "video": video}


def size_arguments(kind: str, settings: PartSettings) -> dict[str, Any] | None:
    if settings.get("volume"):  # Qwen3-VL's processor bounds all of a video's frames together.
        return None
    return {
        "size": {"shortest_edge": settings["min_pixels"], "longest_edge": settings["max_pixels"]}
    }


def export_sampling(info: ModelInfo, settings: ModelSettings, processor: Any) -> list[str]:
    video = info.processor["video"]
    obeyed = set_sampling(processor.video_processor, video, "qwen", **_RATE)
    # Its processor would round this down to whole groups of frames.
    processor.video_processor.min_frames += -video["min_frames"] % video["group"]
    return obeyed


def _export_qwen3(info: ModelInfo, settings: ModelSettings, processor: Any) -> list[str]:
    video, videos = info.processor["video"], processor.video_processor
    # The nearest to a frame's budget. It counts whole tokens, and pads an odd frame otherwise.
    if tokens := video["max_pixels"] // (videos.patch_size * videos.merge_size) ** 2:
        size = {"shortest_edge": video["volume"][0], "longest_edge": 1 << 40}
        set_options(
            videos, {"cap_pixels_per_frame": True, "max_video_tokens": tokens, "size": size}
        )
    return set_sampling(videos, video, "qwen3", **_RATE)


def _family(name: str, model_types: tuple[str, ...], **hooks: Any) -> Family:
    return Family(
        name, model_types, mrope=True, box_format=name, size_arguments=size_arguments, **hooks
    )


QWEN2_VL = _family(
    "qwen2-vl",
    ("qwen2_vl",),
    media=partial(_qwen2, timed=False),
    export=export_sampling,
    processors=("Qwen2VLProcessor", *_QWEN2_PARTS),
)
QWEN2_5_VL = _family(
    "qwen2.5-vl",
    ("qwen2_5_vl",),
    media=partial(_qwen2, timed=True),
    export=export_sampling,
    processors=("Qwen2_5_VLProcessor", *_QWEN2_PARTS),
)
QWEN3_VL = _family(
    "qwen3-vl",
    ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
    media=_qwen3,
    export=_export_qwen3,
    processors=("Qwen3VLProcessor", "Qwen2VLImageProcessor", "Qwen3VLVideoProcessor"),
)
