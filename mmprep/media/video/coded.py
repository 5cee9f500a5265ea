"""Decoding chosen frames of a video file: those of a plain sequential decode, with less work."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, BinaryIO, Self

import av
from av.video.frame import PictureType

from mmprep.media import faults
from mmprep.media.completeness import require_complete
from mmprep.media.container import demux, open_container, rejecting
from mmprep.media.resize import Pixels
from mmprep.media.video.display import displayed
from mmprep.media.video.timeline import (
    Packet,
    Timeline,
    can_skip,
    needed_packets,
    scan_packets,
    video_stream,
)

_MOST_HELD = 64 << 20
"""Bytes of a file whose packets stay in memory, so that it is read only once."""


class PacketsMislead(Exception):
    """The decoder did not give the frames that the packets promised."""


@dataclass(frozen=True)
class CodedVideo:
    file: BinaryIO
    timeline: Timeline
    packets: Sequence[Packet] | None
    """If frames can be told by them, so that not all need decoding."""
    held: list[tuple[av.VideoStream, list[Any]]] = field(default_factory=list)
    """A short file's open stream and its packets, until frames have been decoded of them."""

    @classmethod
    @contextmanager
    def by_packets(cls, file: BinaryIO) -> Iterator[Self]:
        require_complete(file)
        held: list[Any] | None = [] if file.seek(0, 2) <= _MOST_HELD else None
        with open_container(file, "video") as container:
            stream = video_stream(container, file.name)
            packets = scan_packets(container, stream, file.name, held)
            timeline = Timeline.of(stream, [(p.pts, p.duration) for p in packets if p.shown])
            if not can_skip(container, packets):
                yield cls(file, timeline, None)
                return
            keys = sorted(p.pts or 0 for p in packets if p.key and p.shown)
            timeline = replace(timeline, key_ticks=keys if len(timeline) > 1 else ())
            yield cls(file, timeline, packets, [(stream, held)] if held else [])

    @classmethod
    def by_decoding(cls, file: BinaryIO) -> Self:
        with open_container(file, "video") as container:
            stream = video_stream(container, file.name)
            every = _all_frames(demux(container, stream), stream, file.name)
            frames = [(frame.pts, frame.duration) for frame in every]
            return cls(file, Timeline.of(stream, frames), None)

    def frames(self, numbers: Sequence[int]) -> Iterator[Pixels]:
        ticks, kept = [self.timeline.ticks[number] for number in numbers], 0
        runs = needed_packets(self.packets, ticks) if self.packets else None
        with self._stream() as (stream, packets):
            if runs:
                frames = _by_time(packets, stream, runs, ticks)
            else:
                every = _all_frames(packets, stream, self.file.name)
                frames = _by_count(every, numbers, len(self.timeline))
            for pixels in displayed(frames, stream, self.file.name):
                kept += 1
                yield pixels
        if kept < len(numbers):
            raise PacketsMislead

    @contextmanager
    def _stream(self) -> Iterator[tuple[av.VideoStream, Iterable[Any]]]:
        """With its packets from the first. Opening a file takes as long as decoding ten frames."""
        if self.held:
            with rejecting(self.file.name):
                yield self.held.pop()
            return
        with open_container(self.file, "video") as container:
            stream = video_stream(container, self.file.name)
            yield stream, demux(container, stream)


def _all_frames(
    packets: Iterable[Any], stream: av.VideoStream, path: str
) -> Iterator[av.VideoFrame]:
    for packet in chain(packets, [None]):
        for frame in stream.decode(packet):
            if frame.is_corrupt:
                raise faults.damaged(path, "the decoder had to make up part of a frame")
            yield frame


def _by_count(
    frames: Iterator[av.VideoFrame], indices: Sequence[int], expected: int
) -> Iterator[av.VideoFrame]:
    wanted, count = set(indices), 0
    for count, frame in enumerate(frames, 1):
        if count - 1 in wanted:
            yield frame
    if count != expected:
        raise PacketsMislead


def _by_time(
    coded: Iterable[Any], stream: av.VideoStream, runs: Sequence[range], ticks: Sequence[int]
) -> Iterator[av.VideoFrame]:
    """Decode only the runs. Demuxing past the rest is cheap, and unlike a seek cannot miss."""
    decoder = stream.codec_context
    # In HEVC, a frame marked as unreferenced can still serve a higher temporal layer.
    may_skip = decoder.name == "h264"
    wanted, due = set(ticks), iter(ticks)
    packets = enumerate(coded)

    def decode(run: range) -> Iterator[av.VideoFrame]:
        for number, packet in packets:
            if number in run:
                decoder.skip_frame = (
                    "NONREF" if may_skip and packet.pts not in wanted else "DEFAULT"
                )
                yield from decoder.decode(packet)
            if number == run[-1]:
                break
        yield from decoder.decode(None)
        decoder.flush_buffers()

    try:
        for run in runs:
            for place, frame in enumerate(decode(run)):
                # An MP4 without a keyframe table calls every packet a keyframe.
                false_start = run.start and not place and frame.pict_type != PictureType.I
                if false_start or frame.is_corrupt:
                    raise PacketsMislead
                if frame.pts in wanted:
                    if frame.pts != next(due, None):
                        raise PacketsMislead
                    yield frame
    except av.FFmpegError:
        raise PacketsMislead from None  # A full decode shows whether the file is to blame.
