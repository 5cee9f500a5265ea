"""Reading chosen frames of a video, whatever it is stored as."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, Protocol, TypeVar

import numpy as np

from mmprep.media import faults
from mmprep.media.geometry import Size
from mmprep.media.resize import Pixels, resize, size_of
from mmprep.media.source import name_of, open_source
from mmprep.media.video.coded import CodedVideo, PacketsMislead
from mmprep.media.video.decord import DecordFrames
from mmprep.media.video.listed import NPY_MAGIC, ArrayFrames, ImageFrames, listed_frames
from mmprep.media.video.timeline import Timeline
from mmprep.sample import Image, Video

T = TypeVar("T")
Choose = Callable[[Timeline], list[int]]
"""The frames to keep, ascending. One may be named more than once."""
Collect = Callable[[Iterator[Pixels], int], T]
"""From all those frames, upright RGB, and their number. It may be called afresh."""
_SPARSE = 32
"""Frames of a video for each that is kept. Two a second of 60 are still fewer."""


class _FrameSource(Protocol):
    @property
    def timeline(self) -> Timeline: ...

    def frames(self, numbers: Sequence[int]) -> Iterator[Pixels]:
        """`numbers` strictly ascend."""


@dataclass(frozen=True)
class Sampling:
    choose: Choose
    fit: Callable[[Size, int], Size]
    """The size to store, from the first upright frame's size and the number of frames."""
    resample: str


@dataclass(frozen=True)
class Clip(Generic[T]):
    pixels: T
    indices: list[int]
    timeline: Timeline
    """Of the part of the video that the record's `clip` names. `indices` count within it."""
    source_size: Size
    repeatable: bool
    """Whether a loader could decode it again at fair cost, with one plan for every frame."""


class Still(Video, tag="still"):
    """One image as every frame. It is decoded once, and no frame is sampled away."""


def image_as_video(image: Image, frames: int) -> Video:
    return Still(frames=[image] * frames, purpose=image.purpose)


def read_video(video: Video | str, sampling: Sampling, decoder: str = "av") -> Clip[Pixels]:
    """[frames, H, W, 3]. Each frame is resized as it arrives, so memory follows those kept."""
    video = Video(video) if isinstance(video, str) else video
    collect = partial(stacked, fit=sampling.fit, resample=sampling.resample, name=name_of(video))
    return read_frames(video, sampling.choose, collect, decoder)


def stacked(
    frames: Iterator[Pixels], count: int, fit: Callable[[Size, int], Size], resample: str, name: str
) -> Pixels:
    """All frames at the size that `fit` gives for the first."""
    for number, frame in enumerate(frames):
        if not number:
            size = fit(size_of(frame), count)
            faults.require_storable(name, count, *size)
            pixels = np.empty((count, *size, 3), np.uint8)
        pixels[number] = resize(frame, size, resample)
    return pixels


def read_frames(video: Video, choose: Choose, collect: Collect[T], decoder: str = "av") -> Clip[T]:
    name = name_of(video)

    def read(source: _FrameSource) -> Clip[T]:
        if not len(source.timeline):
            raise faults.damaged(name, "no frame can be decoded")
        timeline, sizes = source.timeline.within(video.clip, name), []
        indices = choose(timeline)
        repeats = Counter(timeline.first + index for index in indices)

        def frames() -> Iterator[Pixels]:
            for pixels, count in zip(source.frames(list(repeats)), repeats.values(), strict=True):
                sizes.append(size_of(pixels))
                yield from [pixels] * count

        pixels = collect(frames(), len(indices))
        dense = isinstance(source, ImageFrames) or len(source.timeline) <= _SPARSE * len(repeats)
        return Clip(pixels, indices, timeline, sizes[0], dense and len(set(sizes)) == 1)

    if (images := listed_frames(video)) is not None:
        return read(ImageFrames(images, video.fps, name))
    with open_source(video) as file:
        magic = file.read(len(NPY_MAGIC))
        file.seek(0)
        if magic == NPY_MAGIC:
            return read(ArrayFrames(file, video.fps))
        if decoder == "decord":
            return read(DecordFrames(file))
        try:
            return read(CodedVideo.by_packets(file))
        except PacketsMislead:
            # A loader would count by packets, and might miss the one that misleads.
            return replace(read(CodedVideo.by_decoding(file)), repeatable=False)
