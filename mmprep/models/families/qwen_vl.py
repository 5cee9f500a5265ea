"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: dynamic patches, video and M-RoPE."""

from functools import partial
from typing import Any

from mmprep.chat.segments import Placeholder
from mmprep.media.video.sampling import FrameRule
from mmprep.models.model import Checkpoint, Family, MediaPart
from mmprep.models.parts.frames import Frames
from mmprep.models.parts.patches import PatchedImage, PatchedVideo, TimestampedVideo
from mmprep.models.processors import patches, resampling

MARKERS = "<|vision_start|>", "<|vision_end|>"
IMAGE_KEYS = "pixel_values", "image_grid_thw"
VIDEO_KEYS = "pixel_values_videos", "video_grid_thw"


def _bounds(source: Any) -> tuple[int, int]:
    return source.size["shortest_edge"], source.size["longest_edge"]


def _image(processor: Any) -> PatchedImage:
    images = processor.image_processor
    least, most = _bounds(images)
    return PatchedImage(
        Placeholder(processor.image_token, *MARKERS),
        patches(images, *IMAGE_KEYS),
        min_pixels=least,
        max_pixels=most,
        resample=resampling(images),
    )


def _frames(videos: Any, method: str) -> Frames:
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
        frames=_frames(videos, "qwen"),
        video_pixels=cap and int(cap * 0.9),
        tokens_per_second=checkpoint.config.vision_config.tokens_per_second if timed else None,
    )
    return {"image": _image(processor), "video": video}


def _qwen3(checkpoint: Checkpoint) -> dict[str, MediaPart]:
    processor, videos = checkpoint.processor, checkpoint.processor.video_processor
    video = TimestampedVideo(
        Placeholder(processor.video_token, *MARKERS, keeps_markers=False),
        patches(videos, *VIDEO_KEYS),
        resample=resampling(videos),
        frames=_frames(videos, "qwen3"),
        volume=_bounds(videos),
        frame_cap=_token_cap(videos),
    )
    return {"image": _image(processor), "video": video}


QWEN2_VL = Family(
    "qwen2-vl", ("qwen2_vl",), partial(_qwen2, timed=False), mrope=True, box_format="qwen2-vl"
)
QWEN2_5_VL = Family(
    "qwen2.5-vl", ("qwen2_5_vl",), partial(_qwen2, timed=True), mrope=True, box_format="qwen2.5-vl"
)
QWEN3_VL = Family(
    "qwen3-vl", ("qwen3_vl", "qwen3_vl_moe"), _qwen3, mrope=True, box_format="qwen3-vl"
)
