"""Decoding chosen frames of a video file: those of a plain sequential decode, with less work."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import BinaryIO, Self

import av
from av.container import InputContainer
from av.video.frame import PictureType

from mmprep.media import faults
from mmprep.media.completeness import require_complete
from mmprep.media.container import demux, open_container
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


class PacketsMislead(Exception):
    """The decoder did not give the frames that the packets promised."""


@dataclass(frozen=True)
class CodedVideo:
    file: BinaryIO
    timeline: Timeline
    packets: Sequence[Packet] | None
    """If frames can be told by them, so that not all need decoding."""

    @classmethod
    def by_packets(cls, file: BinaryIO) -> Self:
        require_complete(file)
        with open_container(file, "video") as container:
            stream = video_stream(container, file.name)
            packets = scan_packets(container, stream, file.name)
            timeline = Timeline.of(stream, [(p.pts, p.duration) for p in packets if p.shown])
            return cls(file, timeline, packets if can_skip(container, packets) else None)

    @classmethod
    def by_decoding(cls, file: BinaryIO) -> Self:
        with open_container(file, "video") as container:
            stream = video_stream(container, file.name)
            frames = [(f.pts, f.duration) for f in _all_frames(container, stream, file.name)]
            return cls(file, Timeline.of(stream, frames), None)

    def frames(self, numbers: Sequence[int]) -> Iterator[Pixels]:
        ticks, kept = [self.timeline.ticks[number] for number in numbers], 0
        runs = needed_packets(self.packets, ticks) if self.packets else None
        with open_container(self.file, "video") as container:
            stream = video_stream(container, self.file.name)
            if runs:
                frames = _by_time(container, stream, runs, ticks)
            else:
                every = _all_frames(container, stream, self.file.name)
                frames = _by_count(every, numbers, len(self.timeline))
            for pixels in displayed(frames, stream, self.file.name):
                kept += 1
                yield pixels
        if kept < len(numbers):
            raise PacketsMislead


def _all_frames(
    container: InputContainer, stream: av.VideoStream, path: str
) -> Iterator[av.VideoFrame]:
    for packet in chain(demux(container, stream), [None]):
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
    container: InputContainer, stream: av.VideoStream, runs: Sequence[range], ticks: Sequence[int]
) -> Iterator[av.VideoFrame]:
    """Decode only the runs. Demuxing past the rest is cheap, and unlike a seek cannot miss."""
    decoder = stream.codec_context
    # In HEVC, a frame marked as unreferenced can still serve a higher temporal layer.
    may_skip = decoder.name == "h264"
    wanted, due = set(ticks), iter(ticks)
    packets = enumerate(demux(container, stream))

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
