"""Video: which frames it shows and when, choosing some, and decoding only those."""

from mmprep.media.video.read import (
    ChosenFrames,
    Clip,
    Collect,
    Still,
    VideoHeader,
    image_as_video,
    read_frames,
)

__all__ = [
    "ChosenFrames",
    "Clip",
    "Collect",
    "Still",
    "VideoHeader",
    "image_as_video",
    "read_frames",
]
