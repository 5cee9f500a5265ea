"""A sample's media as a processor takes it, decoded apart from `encode` where that can be."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import av
import numpy as np
from PIL import Image as Pillow
from PIL import ImageOps
from transformers.video_utils import VideoMetadata

from mmprep import storage
from mmprep.format.meta import MediaItem
from mmprep.media.audio import read_audio
from mmprep.media.image import read_image
from mmprep.media.pages import extra_for
from mmprep.media.source import open_source
from mmprep.media.video.animated import is_image_file
from mmprep.models.family import Incomparable
from mmprep.models.generic.processor import (
    component,
)
from mmprep.sample import Audio, Image, Media, Video

_LONGEST_SOUND = 3600
"""Seconds. Processors cut long before."""


def media_arguments(
    processor: Any, media: Sequence[Media], items: Sequence[MediaItem]
) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if images := [_picture(part) for part in media if isinstance(part, Image)]:
        options["images"] = images
    kept = iter(item.frame_indices or [] for item in items if item.kind == "video")
    if videos := [_frames(part, next(kept)) for part in media if isinstance(part, Video)]:
        options["videos"], options["video_metadata"] = map(list, zip(*videos, strict=True))
        options |= {"input_data_format": "channels_last", "do_sample_frames": False}
    heard = [item.with_sound for item in items if item.kind == "video"]
    if any(heard) and not all(heard):
        raise Incomparable("the model has no positions for videos both with and without sound")
    sounds, owners, numbers = list[Audio](), list[int | None](), count()
    for part in media:
        if isinstance(part, Audio):
            sounds.append(part)
            owners.append(None)
        elif isinstance(part, Video) and any(heard):
            # With a clip, a sound counts by the container's times.
            sounds.append(Audio(part.path, part.offset, part.size, clip=(0, None)))
            owners.append(next(numbers))
    if sounds:
        rate = component(processor, "audio").sampling_rate
        options["audio"] = [read_audio(s, rate, rate * _LONGEST_SOUND)[0] for s in sounds]
    if any(heard):
        options |= {"load_audio_from_video": True, "audio_from_video_indices": owners}
    return options


def _picture(image: Image) -> Pillow.Image:
    with open_source(image) as file:
        if image.page is not None or extra_for(file.read(64)):  # Processors are given it decoded.
            return Pillow.fromarray(read_image(image))
        return ImageOps.exif_transpose(Pillow.open(file))


def _frames(video: Video, indices: list[int]) -> tuple[Any, Any]:
    """From a plain decode of every frame, which shares nothing with `encode`'s seeking."""
    if video.frames or video.clip or video.path.endswith(".npy") or storage.is_folder(video.path):
        raise Incomparable("the processor takes no clip, array or list of frames as a video")
    with open_source(video) as file:
        if is_image_file(file.read(64)):
            raise Incomparable("the processor takes no animated image or pages as a video")
    kept, wanted, total = {}, set(indices), 0
    with open_source(video) as file, av.open(file, "r") as container:
        stream = container.streams.video[0]
        rate = float(stream.average_rate or 0)
        for frame in container.decode(stream):
            if frame.rotation or stream.sample_aspect_ratio not in (None, 0, 1):
                raise Incomparable("the processor ignores a video's rotation and pixel aspect")
            if total in wanted:
                kept[total] = frame.to_ndarray(format="rgb24")
            total += 1
    frames = np.stack([kept[index] for index in indices])
    size = {"height": frames.shape[1], "width": frames.shape[2]}
    return frames, VideoMetadata(
        total, fps=rate, duration=total / rate, frames_indices=indices, **size
    )
