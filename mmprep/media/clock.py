"""The clock that a container's picture and sound share, and on which a `clip` counts."""

import av
from av.container import InputContainer
from av.stream import Disposition, Stream

SLACK = 0.1
"""Seconds. Codecs' delays and rounded times put streams this far apart without meaning to."""


def picture_stream(container: InputContainer) -> av.VideoStream | None:
    """The first default stream, or else the first. Cover pictures are not video."""
    streams = [s for s in container.streams.video if not s.disposition & Disposition.attached_pic]
    default = (stream for stream in streams if stream.disposition & Disposition.default)
    return next(default, streams[0] if streams else None)


def start_of(stream: Stream | None) -> float | None:
    if stream is None or stream.start_time is None or not stream.time_base:
        return None
    return float(stream.start_time * stream.time_base)


def clock_zero(container: InputContainer) -> float | None:
    """The timestamp, in seconds, at which a player starts: with the picture or an earlier sound.

    None without a picture, where the first sample is the start.
    """
    picture = start_of(picture_stream(container))
    sound = start_of(next(iter(container.streams.audio), None))
    if picture is None or sound is None:
        return picture
    sound = max(sound, min(picture, 0))  # What comes before 0 only primes the decoder.
    return sound if sound < picture - SLACK else picture
