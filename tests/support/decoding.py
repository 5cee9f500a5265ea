"""Decoding a video as a part does, but without a model to choose its frames and their size."""

from mmprep.format.compact import Resize
from mmprep.media.resize import render
from mmprep.media.video import read_frames
from mmprep.sample import Video


def decode(video, choose, decoder="av"):
    """Its `pixels` are the chosen frames at the size of the first."""

    def collect(frames, count):
        size = frames.header.source_size
        steps = {"pixels": [(Resize(size, "bicubic"),)]}
        return render(frames, {"pixels": (count, *size, 3)}, lambda _: steps)["pixels"]

    return read_frames(
        video if isinstance(video, Video) else Video(video), choose, collect, decoder
    )
