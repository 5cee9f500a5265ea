"""Decoding sound to mono at a model's rate, as `librosa.load` does for the files it reads right."""

import math
from collections.abc import Iterator
from itertools import chain
from typing import BinaryIO

import av
import numpy as np
import soundfile
import soxr
from av.container import InputContainer
from numpy.typing import NDArray

from mmprep.errors import BadSample
from mmprep.media import faults
from mmprep.media.completeness import declares_mp3_length, require_complete
from mmprep.media.container import demux, open_container
from mmprep.media.source import clip_bounds, open_source
from mmprep.sample import Audio, Media

Wave = NDArray[np.float32]

_SOUNDFILE_MAGIC = (b"RIFF", b"RF64", b"fLaC", b"OggS", b"FORM", b"NIST", b".snd")
_MP3_TAGS = (b"ID3", b"TAG", b"LYRICS")
_MIN_RATE = 1000
_JOINED = 1 << 16


def read_audio(source: Media | str, rate: int, max_samples: int) -> tuple[Wave, bool]:
    """At most `max_samples` samples, and whether the sound went on after them."""
    # One more second gives the resampler the context that the whole file would.
    seconds = max_samples / rate + 1
    with open_source(source) as file:
        path = file.name
        start, end = clip_bounds(source.clip if isinstance(source, Audio) else None, path)
        span = start, min(seconds, end - start)
        require_complete(file)
        wave, source_rate = _with_soundfile(file, *span) or _with_ffmpeg(file, *span)
    if source_rate < _MIN_RATE:
        raise faults.damaged(path, f"it claims a sample rate of {source_rate} Hz")
    if not np.isfinite(wave).all():
        raise faults.damaged(path, "some samples are NaN or infinite")
    if source_rate != rate:
        length = math.ceil(len(wave) * (rate / source_rate))
        wave = soxr.resample(wave, source_rate, rate, quality="HQ")[:length]
        wave = np.pad(wave, (0, length - len(wave)))
    return wave[:max_samples], len(wave) > max_samples


def peak_normalised(wave: Wave) -> Wave:
    """Scaled so that its largest magnitude is 1. Silence stays silent."""
    peak = np.abs(wave).max()
    return wave / peak if peak else wave


def to_int16(wave: Wave) -> NDArray[np.int16]:
    """Clipped, then rounded towards zero.

    >>> to_int16(np.array([0.5, -0.25, 1.2], np.float32)).tolist()
    [16383, -8191, 32767]
    """
    return np.asarray(wave.clip(-1, 1) * np.float32(32767), np.int16)


def _samples(start: float, seconds: float, rate: int) -> range:
    """The samples of a stretch of time. The small margin keeps 0.29 s at 100 Hz from being 28."""
    first = int(min(start, 1e9) * rate + 1e-6)
    return range(first, first + max(1, int(seconds * rate + 1e-6)))


def _require_sane_length(path: str, samples: int) -> None:
    if samples > faults.MAX_SOUND_SAMPLES:
        raise BadSample(
            "too_large",
            f"{path} would decode to over {faults.MAX_SOUND_SAMPLES:,} samples; "
            "lower --max-windows or give it a clip",
        )


def _mono(channels: Wave) -> Wave:
    """The mean of [channels, samples]. Adding rows is much faster than reducing a short axis."""
    if len(channels) == 1:
        return channels[0]  # type: ignore[no-any-return]
    total: Wave = channels[0] + channels[1]
    for channel in channels[2:]:
        total += channel
    return total / np.float32(len(channels))


def _with_soundfile(file: BinaryIO, start: float, seconds: float) -> tuple[Wave, int] | None:
    """None leaves the file to FFmpeg."""
    magic = file.read(4)
    # Of a chained Ogg file, in which a second stream begins, libsndfile reads only the first.
    if magic == b"OggS" and b"OggS\0\2" in file.read():
        return None
    # It silently shortens an MP3 or skips its damaged frames, which only a count of all can show.
    if (mp3 := magic not in _SOUNDFILE_MAGIC) and not declares_mp3_length(file):
        return None
    file.seek(0)
    try:
        with soundfile.SoundFile(file) as sound:
            span = _samples(start, seconds, sound.samplerate)
            wanted = max(0, min(sound.frames, span.stop) - span.start)
            if mp3 and (sound.format != "MP3" or wanted != sound.frames):
                return None
            if 0 < sound.frames <= span.start:
                raise faults.clip_outside(file.name, start)
            _require_sane_length(file.name, wanted * sound.channels)
            if span.start:
                sound.seek(span.start)
            if sound.subtype == "PCM_16":  # The same values, but numpy converts them faster.
                frames = sound.read(wanted, "int16", always_2d=True) * np.float32(2**-15)
            else:
                frames = sound.read(wanted, "float32", always_2d=True)
    except soundfile.SoundFileError:
        return None
    return (_mono(frames.T), sound.samplerate) if 0 < len(frames) == wanted else None


def _with_ffmpeg(file: BinaryIO, start: float, seconds: float) -> tuple[Wave, int]:
    mp3_length_is_exact = declares_mp3_length(file)
    with open_container(file, "audio") as container:
        if not container.streams.audio or container.streams.audio[0].codec_context is None:
            raise BadSample("bad_media", f"{file.name} has no sound track to decode; replace it")
        stream, kind = container.streams.audio[0], container.format.name
        pieces, samples, rate = [], 0, 0
        # A seek would land near the start, not on it, so what precedes it is decoded and dropped.
        for frame in _joined(_frames(container, stream, kind == "mp3"), start + seconds):
            if rate and frame.sample_rate != rate:
                raise faults.damaged(file.name, "its sample rate changes part of the way through")
            if not rate:
                rate = frame.sample_rate
                span = _samples(start, seconds, rate)
            if samples + frame.samples > span.start:
                # FFmpeg's own downmix and resampling would differ from librosa's.
                for converted in av.AudioResampler("fltp").resample(frame):
                    piece = _mono(np.asarray(converted.to_ndarray(), np.float32))
                    pieces.append(piece[max(0, span.start - samples) : span.stop - samples])
            samples += frame.samples
            _require_sane_length(file.name, samples - span.start)
            if samples >= span.stop:
                break
        if not samples:
            raise BadSample("bad_media", f"{file.name} holds no samples; replace it")
        if stream.duration and stream.time_base and (kind == "flac" or mp3_length_is_exact):
            declared = float(stream.duration * stream.time_base)
            if samples / rate < min(declared, start + seconds) - 0.1:
                raise faults.truncated(file.name, f"{samples / rate:.1f} of {declared:.1f} s")
    if not pieces:
        raise faults.clip_outside(file.name, start)
    return np.concatenate(pieces), rate


def _joined(frames: Iterator[av.AudioFrame], seconds: float) -> Iterator[av.AudioFrame]:
    """Runs of like frames as one, since handling a frame costs more than decoding it.

    None is held back after `seconds`, so that the caller can stop there.
    """
    held, left = av.AudioFifo(), seconds
    for frame in frames:
        frame.pts = None
        try:
            held.write(frame)
        except ValueError:  # Another rate, layout or format.
            yield from filter(None, [held.read()])
            held = av.AudioFifo()
            held.write(frame)
        left -= frame.samples / max(frame.sample_rate, 1)
        if left < 0.001 or held.samples >= _JOINED:
            yield from filter(None, [held.read()])
    yield from filter(None, [held.read()])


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
