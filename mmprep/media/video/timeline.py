"""Which frames a video shows, and when, from its packets. Headers' frame counts are often wrong."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple

import av
from av.container import InputContainer

from mmprep.errors import BadSample
from mmprep.media import faults
from mmprep.media.clock import SLACK, clock_zero, picture_stream, start_of
from mmprep.media.container import demux
from mmprep.media.source import clip_bounds
from mmprep.sample import TimeRange

_EXACT_TIMES = ("mov", "matroska", "mpegts", "flv")
"""Formats whose packets carry the time at which their frame is shown."""
_DECLARES_DURATION = ("matroska", "flv")


class Packet(NamedTuple):
    pts: int | None
    duration: int
    key: bool
    shown: bool
    """An edit list can hide frames that others are predicted from."""


@dataclass(frozen=True)
class Timeline:
    ticks: list[int]
    """When each frame is shown, ascending, in units of `time_base` seconds."""
    time_base: Fraction
    fps: float
    first: int = 0
    """Of a clip, the number that its first frame has in the whole video."""
    listed: bool = False
    """The frames came without times: from a list, a folder or an array."""
    assumed: bool = False
    """Nor did the record give their rate."""
    start: float = 0.0
    """Seconds from the container's start to the first frame, of the clip if it is one."""
    has_sound: bool = False
    """Whether the container also has a sound track."""
    key_ticks: Sequence[int] = ()
    """Those of the whole video's frames that can be decoded by themselves, as far as is known."""

    def __len__(self) -> int:
        return len(self.ticks)

    def seconds(self, index: int) -> float:
        return float((self.ticks[index] - self.ticks[0]) * self.time_base)

    @property
    def duration(self) -> float:
        return len(self) / self.fps

    def prompt_seconds(self, index: int) -> float:
        """`index / fps`, as processors print it, unless the frame is really shown at another time.

        The two differ in the last digit where a container rounds its times to milliseconds.
        """
        real, even = self.seconds(index), index / self.fps
        return even if abs(real - even) < 0.002 else real

    def snapped(self, indices: list[int], most: float) -> list[int]:
        """Each moved to the nearest key frame, if that is at most so many seconds away.

        None moves half the way to a neighbour, so that they stay apart and in order.
        """
        ticks, keys, reach = self.ticks, self.key_ticks, most / self.time_base
        chosen, moved = sorted({ticks[index] for index in indices}), {}
        for before, tick, after in zip(
            [-math.inf, *chosen], chosen, [*chosen[1:], math.inf], strict=False
        ):
            place = bisect_left(keys, tick)
            near = [
                key
                for key in keys[max(place - 1, 0) : place + 1]
                if before + tick < 2 * key < tick + after and abs(key - tick) <= reach
                if ticks[0] <= key <= ticks[-1]
            ]
            moved[tick] = min(near, key=lambda key: abs(key - tick), default=tick)
        return [bisect_left(ticks, moved[ticks[index]]) for index in indices]

    def within(self, clip: TimeRange | None, name: str) -> "Timeline":
        """The frames that a player shows from the clip's start until its end."""
        if clip is None:
            return self
        start, end = clip_bounds(clip, name)
        if self.assumed:
            raise BadSample("bad_record", f"{name} has a clip but no frame rate; give its `fps`")
        if start - self.start >= max(self.duration, self.seconds(-1)):
            raise faults.clip_outside(name, start)
        if end <= self.start:
            raise BadSample(
                "bad_record",
                f"the picture of {name} starts at {self.start:.2f} s, after its clip ends at "
                f"{end} s; mend the clip",
            )
        start, end = max(0, start - self.start), end - self.start
        frames, slack = range(len(self)), 0.001  # Times may be rounded to milliseconds.
        first = bisect_right(frames, start + slack, key=self.seconds) - 1
        stop = max(first + 1, bisect_left(frames, end - slack, key=self.seconds))
        until = self.seconds(stop) if stop < len(self) else self.seconds(-1) + 1 / self.fps
        span = until - self.seconds(first)
        fps = self.fps if abs(span * self.fps - (stop - first)) < 0.5 else (stop - first) / span
        shown_at = self.start + self.seconds(first)
        return replace(self, ticks=self.ticks[first:stop], fps=fps, first=first, start=shown_at)

    @classmethod
    def of(cls, stream: av.VideoStream, frames: Sequence[tuple[int | None, int]]) -> "Timeline":
        """From each frame's time and duration."""
        timeline, container = cls._of_frames(stream, frames), stream.container
        assert isinstance(container, InputContainer)
        first, zero = start_of(stream), clock_zero(container)
        # A header does not know when a picture begins that comes long after the sound.
        times = [pts for pts, _ in frames if pts is not None]
        if times and stream.time_base and container.format.name.startswith(_EXACT_TIMES):
            first = float(min(times) * stream.time_base)
        late = 0.0 if first is None or zero is None else first - zero
        has_sound = bool(container.streams.audio)
        return replace(timeline, start=late if late > SLACK else 0.0, has_sound=has_sound)

    @classmethod
    def _of_frames(
        cls, stream: av.VideoStream, frames: Sequence[tuple[int | None, int]]
    ) -> "Timeline":
        time_base = stream.time_base or Fraction(1, 25)
        nominal = stream.average_rate or stream.guessed_rate or Fraction(25)
        timed = sorted((pts, duration) for pts, duration in frames if pts is not None)
        if len({pts for pts, _ in timed}) < max(2, len(frames)):
            return cls(list(range(len(frames))), 1 / nominal, float(nominal))
        ticks = [pts for pts, _ in timed]
        span = (ticks[-1] - ticks[0] + (timed[-1][1] or ticks[-1] - ticks[-2])) * time_base
        # The stated rate is exact where times are rounded to milliseconds, but may be untrue.
        stated_holds = abs(span * nominal - len(ticks)) < 0.5
        return cls(ticks, time_base, float(nominal if stated_holds else len(ticks) / span))


def video_stream(container: InputContainer, path: str) -> av.VideoStream:
    if (stream := picture_stream(container)) is None:
        raise BadSample("bad_media", f"{path} has no video stream; list it as what it is")
    if stream.codec_context is None:
        raise BadSample("bad_media", f"{path} has a codec that FFmpeg lacks; convert it to H.264")
    faults.require_sane_size(path, stream.codec_context.height, stream.codec_context.width)
    faults.require_sane_length(path, stream.frames, (container.duration or 0) / av.time_base)
    stream.codec_context.thread_count = 1
    return stream


def scan_packets(
    container: InputContainer, stream: av.VideoStream, path: str, held: list[Any] | None = None
) -> list[Packet]:
    """The stream's packets in decoding order. Adds their data to `held`."""
    declared = container.duration if container.format.name.startswith(_DECLARES_DURATION) else None
    packets, end = [], 0.0
    # A declared duration is that of the longest stream.
    for packet in demux(container, None if declared else stream):
        duration = packet.duration or 0
        if declared and packet.pts is not None and packet.time_base:
            end = max(end, (packet.pts + duration) * float(packet.time_base))
        if packet.stream_index == stream.index:
            packets.append(Packet(packet.pts, duration, packet.is_keyframe, not packet.is_discard))
            if held is not None:
                held.append(packet)
            if len(packets) > faults.MAX_FRAMES:
                faults.require_sane_length(path, len(packets))
    # The last frame may be held for longer than its packet says.
    if declared and end + max(2.0, 0.05 * end) < declared / av.time_base:
        raise faults.truncated(path, f"{end:.1f} of {declared / av.time_base:.1f} s")
    return packets


def can_skip(container: InputContainer, packets: Sequence[Packet]) -> bool:
    """Whether frames can be told by their packets' times, so that not all need decoding."""
    times = {packet.pts for packet in packets}
    return (
        container.format.name.startswith(_EXACT_TIMES)
        and None not in times
        and len(times) == len(packets)
    )


def needed_packets(packets: Sequence[Packet], wanted: Sequence[int]) -> list[range] | None:
    """The runs of packets, each from a keyframe, that decode the frames shown at `wanted` ticks.

    None if the packets' times make no sense, or the stream starts inside a group of pictures:
    then its packets overcount its frames.
    """
    keys = [i for i, packet in enumerate(packets) if packet.key]
    key_times = [packets[i].pts or 0 for i in keys]
    if not keys or keys[0] or key_times != sorted(key_times):
        return None
    if any(packet.shown and (packet.pts or 0) < key_times[0] for packet in packets):
        return None
    position = {packet.pts: i for i, packet in enumerate(packets)}
    runs: list[range] = []
    for tick in wanted:
        # By time, not position: in an open group, a frame can need the keyframe before its own.
        start, stop = keys[bisect_right(key_times, tick) - 1], position.get(tick, -1) + 1
        if stop <= start:
            return None
        if runs and start <= runs[-1].stop:
            runs[-1] = range(runs[-1].start, max(runs[-1].stop, stop))
        else:
            runs.append(range(start, stop))
    return runs
