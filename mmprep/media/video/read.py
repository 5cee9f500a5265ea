"""Reading chosen frames of a video, whatever it is stored as."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Generic, Protocol, TypeVar

from mmprep.errors import BadSample
from mmprep.media import faults
from mmprep.media.geometry import Size
from mmprep.media.meter import Meter, meter_for
from mmprep.media.resize import Pixels, size_of
from mmprep.media.signatures import picture_signature
from mmprep.media.source import HeldVideo, name_of, open_source
from mmprep.media.video.animated import frames_of, is_image_file
from mmprep.media.video.coded import CodedVideo, PacketsMislead
from mmprep.media.video.decord import DecordFrames
from mmprep.media.video.listed import NPY_MAGIC, ArrayFrames, ImageFrames, listed_frames
from mmprep.media.video.timeline import Timeline
from mmprep.sample import Image, Video

T = TypeVar("T")
Choose = Callable[[Timeline], list[int]]
"""The frames to keep, ascending. One may be named more than once."""
Collect = Callable[["ChosenFrames", int], T]
"""From all those frames, upright RGB, and their number. It may be called afresh."""
_SPARSE = 32
"""Frames of a video for each that is kept. Two a second of 60 are still fewer."""


class _FrameSource(Protocol):
    @property
    def timeline(self) -> Timeline: ...

    def frames(self, numbers: Sequence[int]) -> Iterator[Pixels]:
        """`numbers` strictly ascend."""


@dataclass(frozen=True)
class VideoHeader:
    """What is known of a video once its frames are chosen, and the first of them is decoded."""

    indices: list[int]
    timeline: Timeline
    """Of the part of the video that the record's `clip` names. `indices` count within it."""
    source_size: Size
    """Of that frame, upright. Only a decoded frame tells it."""


class ChosenFrames(Iterator[Pixels]):
    """They are decoded one by one, as they are asked for."""

    def __init__(self, header: VideoHeader, frames: Iterator[Pixels]) -> None:
        self.header, self._frames = header, frames

    def __next__(self) -> Pixels:
        return next(self._frames)


@dataclass(frozen=True)
class Clip(VideoHeader, Generic[T]):
    pixels: T
    """What was made of the frames."""
    repeatable: bool
    """Whether a loader could decode it again at fair cost, with one plan for every frame."""


class Still(Video, tag="still"):
    """One image as every frame. It is decoded once, and no frame is sampled away."""


def image_as_video(image: Image, frames: int) -> Video:
    return Still(frames=[image] * frames, purpose=image.purpose)


def read_frames(video: Video, choose: Choose, collect: Collect[T], decoder: str = "av") -> Clip[T]:
    if meter := meter_for(video):
        # A fault in a frame that only the signature needs must not cost the sample.
        with suppress(BadSample):
            return _read_frames(video, choose, collect, decoder, meter, signed=True)
    return _read_frames(video, choose, collect, decoder, meter, signed=False)


def _read_frames(
    video: Video,
    choose: Choose,
    collect: Collect[T],
    decoder: str,
    meter: Meter | None,
    signed: bool,
) -> Clip[T]:
    name = name_of(video)

    def read(source: _FrameSource) -> Clip[T]:
        if not len(source.timeline):
            raise faults.damaged(name, "no frame can be decoded")
        timeline, sizes = source.timeline.within(video.clip, name), []
        indices = choose(timeline)
        repeats = Counter(timeline.first + index for index in indices)
        # A look at the first frame alone is followed by the reading that counts.
        is_glance = indices == [0] and len(timeline) > 1
        wanted = Meter.frames_wanted(len(timeline)) if signed and not is_glance else []
        wanted, signatures = [timeline.first + index for index in wanted], {}

        def frames() -> Iterator[Pixels]:
            numbers = sorted({*repeats, *wanted})
            for pixels, number in zip(source.frames(numbers), numbers, strict=True):
                if number in wanted:
                    signatures[number] = picture_signature(pixels)
                if number in repeats:
                    sizes.append(size_of(pixels))
                    yield from [pixels] * repeats[number]

        first = next(rest := frames())
        header = VideoHeader(indices, timeline, sizes[0])
        pixels = collect(ChosenFrames(header, chain([first], rest)), len(indices))
        if meter and not (signed and is_glance):
            deque(rest if len(signatures) < len(set(wanted)) else (), 0)
            timing = None if timeline.assumed else (timeline.duration, timeline.fps)
            meter.frames([signatures[number] for number in wanted], sizes[0], timing)
        dense = isinstance(source, ImageFrames) or len(source.timeline) <= _SPARSE * len(repeats)
        return Clip(indices, timeline, sizes[0], pixels, dense and len(set(sizes)) == 1)

    def read_within(image: Image) -> Clip[T] | None:
        source = frames_of(image, video.fps, name)
        # An earlier release's loader would take the file's first picture for every frame.
        return replace(read(source), repeatable=False) if source else None

    if (images := listed_frames(video)) is not None:
        still = isinstance(video, Still)
        clip = read_within(images[0]) if len(images) == 1 and not still else None
        clip = clip or read(ImageFrames(images, video.fps, name, still))
        if meter:
            meter.listed(images)
        return clip
    with open_source(video) as file:
        if meter:
            meter.file(file)
            file.seek(0)
        head = file.read(64)
        file.seek(0)
        # The compact store holds only what FFmpeg or numpy reads.
        pictures = is_image_file(head) and not isinstance(video, HeldVideo)
        if pictures and (clip := read_within(Image(video.path, video.offset, video.size))):
            return clip
        if head.startswith(NPY_MAGIC):
            return read(ArrayFrames(file, video.fps))
        if decoder == "decord":
            return read(DecordFrames(file))
        try:
            with CodedVideo.by_packets(file) as coded:
                return read(coded)
        except PacketsMislead:
            # A loader would count by packets, and might miss the one that misleads.
            return replace(read(CodedVideo.by_decoding(file)), repeatable=False)
