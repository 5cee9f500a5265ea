"""Decoding sound with FFmpeg: the tracks of containers, and the files that libsndfile misreads."""

from collections.abc import Iterator
from itertools import chain
from typing import BinaryIO

import av
import numpy as np
from av.container import InputContainer

from mmprep.errors import BadSample
from mmprep.media import faults
from mmprep.media.audio.channels import Downmix, Wave
from mmprep.media.clock import SLACK, clock_zero, picture_stream
from mmprep.media.completeness import declares_mp3_length
from mmprep.media.container import demux, open_container

_MP3_TAGS = (b"ID3", b"TAG", b"LYRICS")
_JOINED = 1 << 16
_TIMED = ("mov", "matroska", "mpeg", "flv")
"""Formats that say when each packet is heard. In others, a sample's time is its number."""
_ROUNDING = 0.002
"""Seconds. Matroska counts milliseconds."""
_RESTART = 1.0
"""Seconds. Times that go back by more have started afresh, as where two files were joined."""

_NumberedFrame = tuple[int, av.AudioFrame]
"""The number of a frame's first sample, and the frame."""


def sample_range(start: float, seconds: float, rate: int) -> range:
    """The samples of a stretch of time. The small margin keeps 0.29 s at 100 Hz from being 28."""
    first = int(min(start, 1e9) * rate + 1e-6)
    return range(first, first + max(1, int(seconds * rate + 1e-6)))


def sound_stream(container: InputContainer) -> av.AudioStream | None:
    """The first track, if FFmpeg can decode it."""
    stream = next(iter(container.streams.audio), None)
    return None if stream is None or stream.codec_context is None else stream


def has_clock(container: InputContainer) -> bool:
    return container.format.name.startswith(_TIMED) or picture_stream(container) is not None


def with_ffmpeg(
    file: BinaryIO, start: float, seconds: float, mix: Downmix, on_clock: bool
) -> tuple[Wave, int]:
    """`on_clock` counts by the container's times, with silence where the track has no sound."""
    mp3_length_is_exact = declares_mp3_length(file)
    with open_container(file, "audio") as container:
        if (stream := sound_stream(container)) is None:
            raise BadSample("bad_media", f"{file.name} has no sound track to decode; replace it")
        kind = container.format.name
        frames = _frames(container, stream, kind == "mp3")
        if on_clock and has_clock(container):
            placed = _by_time(frames, float(stream.time_base or 0), clock_zero(container))
        else:
            placed = _by_count(frames)
        pieces, end, rate = [], 0, 0
        # A seek would land near the start, not on it, so what precedes it is decoded and dropped.
        for at, frame in _joined(placed, start + seconds):
            if rate and frame.sample_rate != rate:
                raise faults.damaged(file.name, "its sample rate changes part of the way through")
            if not rate:
                rate = frame.sample_rate
                span = sample_range(start, seconds, rate)
            end = max(end, at + frame.samples)
            faults.require_sane_sound(file.name, min(end, span.stop) - span.start)
            if at + frame.samples > span.start and at < span.stop:
                # FFmpeg's own downmix and resampling would differ from librosa's.
                (converted,) = av.AudioResampler("fltp").resample(frame)
                block, skipped = np.asarray(converted.to_ndarray(), np.float32), span.start - at
                pieces.append((max(0, -skipped), mix(block[:, max(0, skipped) : span.stop - at])))
            if end >= span.stop:
                break
        if not rate:
            raise BadSample("bad_media", f"{file.name} holds no samples; replace it")
        if stream.duration and stream.time_base and (kind == "flac" or mp3_length_is_exact):
            declared = float(stream.duration * stream.time_base)
            if end / rate < min(declared, start + seconds) - 0.1:
                raise faults.truncated(file.name, f"{end / rate:.1f} of {declared:.1f} s")
    if end <= span.start:
        raise faults.clip_outside(file.name, start)
    wave = np.zeros(min(end, span.stop) - span.start, np.float32)
    for at, piece in pieces:
        wave[at : at + len(piece)] = piece
    return wave, rate


def _by_count(frames: Iterator[av.AudioFrame]) -> Iterator[_NumberedFrame]:
    at = 0
    for frame in frames:
        yield at, frame
        at += frame.samples


def _by_time(
    frames: Iterator[av.AudioFrame], tick: float, zero: float | None
) -> Iterator[_NumberedFrame]:
    """Each follows the one before, unless its time says otherwise. `tick` is in seconds."""
    at, rate, slack = 0, 0, _ROUNDING
    for frame in frames:
        if (pts := frame.pts) is not None and (rate := rate or frame.sample_rate):
            zero = pts * tick if zero is None else zero
            if abs(late := pts * tick - zero - at / rate) > slack:
                if at and late < -_RESTART:
                    zero += late
                else:
                    at += round(late * rate)
            slack = SLACK
        yield at, frame
        at += frame.samples


def _joined(frames: Iterator[_NumberedFrame], seconds: float) -> Iterator[_NumberedFrame]:
    """Runs of like frames as one, since handling a frame costs more than decoding it.

    None is held back after `seconds`, so that the caller can stop there.
    """
    held, end = av.AudioFifo(), 0

    def run() -> Iterator[_NumberedFrame]:
        if frame := held.read():
            yield end - frame.samples, frame

    for at, frame in frames:
        frame.pts = None
        if at != end:
            yield from run()
        try:
            held.write(frame)
        except ValueError:  # Another rate, layout or format.
            yield from run()
            held = av.AudioFifo()
            held.write(frame)
        end = at + frame.samples
        if end > (seconds - 0.001) * frame.sample_rate or held.samples >= _JOINED:
            yield from run()
    yield from run()


def _frames(
    container: InputContainer, stream: av.AudioStream, forgiving: bool
) -> Iterator[av.AudioFrame]:
    for packet in chain(demux(container, stream), [None]):
        try:
            yield from stream.decode(packet)
        except av.InvalidDataError:
            # Tags between or after MP3 frames reach the decoder as packets, and hold no sound.
            if not (forgiving and packet and any(tag in bytes(packet) for tag in _MP3_TAGS)):
                raise
