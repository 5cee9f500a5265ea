"""Decoding sound to mono at a model's rate, as `librosa.load` does for the files it reads right."""

import math
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from mmprep.errors import BadSample
from mmprep.media import faults
from mmprep.media.audio.channels import Downmix, require_channel
from mmprep.media.audio.channels import Wave as Wave
from mmprep.media.audio.coded import has_clock, sample_range, sound_stream, with_ffmpeg
from mmprep.media.clock import SLACK
from mmprep.media.completeness import declares_mp3_length, require_complete
from mmprep.media.container import open_container
from mmprep.media.meter import meter_for
from mmprep.media.signatures import SOUND_SECONDS
from mmprep.media.source import clip_bounds, name_of, open_source
from mmprep.sample import Audio, Media, TimeRange, Video

if TYPE_CHECKING:
    from mmprep.media.video.timeline import Timeline

_SOUNDFILE_MAGIC = (b"RIFF", b"RF64", b"fLaC", b"OggS", b"FORM", b"NIST", b".snd")
_MIN_RATE = 1000


def read_audio(
    source: Media | str, rate: int, max_samples: int, plain: bool = False
) -> tuple[Wave, bool]:
    """At most `max_samples` samples, and whether the sound went on after them.

    A `clip` counts by the container's times. `plain` counts from the first sample instead, and
    takes channels that cancel: that is what a recipe of the compact store stands for.
    """
    sound = source if isinstance(source, Audio) else Audio()
    if sound.channels:
        mix = Downmix(name_of(sound))
        wave = mix(_channel_files(sound, rate, max_samples))
    else:
        wave, mix = _read(source, sound.clip, sound.channel, rate, max_samples, plain)
    if not plain:
        mix.require_audible()
    return wave[:max_samples], len(wave) > max_samples


def sound_track(video: Video, timeline: "Timeline") -> Audio | None:
    """A video's own sound, if it has any, on the clock of the frames that were read from it.

    Its first sample is heard with the first frame of `timeline`, and it ends with the video's
    `clip`. Where the track starts later or has a gap, it is silent.
    """
    if not timeline.has_sound:
        return None
    clip = timeline.start, video.clip[1] if video.clip else None
    return Audio(video.path, video.offset, video.size, video.digest, clip=clip)


def channel_count(sound: Audio) -> tuple[int, bool]:
    """From the header. Also says whether the file is an MP3."""
    if sound.channels:
        return len(sound.channels), False
    with open_source(sound) as file:
        if header := _soundfile_header(file):
            return header.channels, False
        with open_container(file, "audio") as container:
            stream = sound_stream(container)
            return stream.channels if stream else 1, container.format.name == "mp3"


def reads_plainly(sound: Audio) -> bool:
    """Whether `read_audio` is sure to give the same of its one file with `plain`."""
    if sound.channels or sound.channel is not None:
        return False
    if not sound.clip:
        return True
    with open_source(sound) as file:
        if _soundfile_header(file) and not _is_chained(file):
            return True
        with open_container(file, "audio") as container:
            return not has_clock(container)


def _read(
    source: Media | str,
    clip: TimeRange | None,
    channel: int | None,
    rate: int,
    max_samples: int,
    plain: bool = False,
) -> tuple[Wave, Downmix]:
    """Of one file, up to a second more than `max_samples`."""
    # That second gives the resampler the context that the whole file would.
    seconds = max_samples / rate + 1
    with open_source(source) as file:
        path = file.name
        start, end = clip_bounds(clip, path)
        span, mix = (start, min(seconds, end - start)), Downmix(path, channel)
        require_complete(file)
        decoded = _with_soundfile(file, *span, mix)
        wave, source_rate = decoded or with_ffmpeg(file, *span, mix, bool(clip) and not plain)
        if source_rate < _MIN_RATE:
            raise faults.damaged(path, f"it claims a sample rate of {source_rate} Hz")
        if not np.isfinite(wave).all():
            raise faults.damaged(path, "some samples are NaN or infinite")
        heard = len(wave) / source_rate
        is_whole = heard < seconds - 0.5
        if (meter := meter_for(source)) and (is_whole or heard >= SOUND_SECONDS):
            duration = heard if is_whole else max(heard, min(_stated_seconds(file), end) - start)
            meter.sound(wave, source_rate, duration)
            meter.file(file)
    if source_rate != rate:
        length = math.ceil(len(wave) * (rate / source_rate))
        wave = soxr.resample(wave, source_rate, rate, quality="HQ")[:length]
        wave = np.pad(wave, (0, length - len(wave)))
    return wave, mix


def _stated_seconds(file: BinaryIO) -> float:
    """0 if the header does not say."""
    file.seek(0)
    if header := _soundfile_header(file):
        return float(header.frames / header.samplerate)
    with open_container(file, "audio") as container:
        return (container.duration or 0) / 1e6


def _channel_files(sound: Audio, rate: int, max_samples: int) -> Wave:
    """[channels, samples] of a recording that has a file for each, or only the chosen one."""
    files, name = sound.channels or [], name_of(sound)
    for file in files:
        if file.clip or file.channels or (file.channel is None and channel_count(file)[0] > 1):
            raise BadSample(
                "bad_record",
                f"{name_of(file)} is listed as one channel of a recording, but has several or a "
                "clip of its own; list mono files, or make each a sound by itself",
            )
    if sound.channel is not None:
        require_channel(name, sound.channel, len(files))
        files = [files[sound.channel]]
    waves = []
    for file in files:
        waves.append(_read(file, sound.clip, file.channel, rate, max_samples)[0])
        faults.require_sane_sound(name, len(waves[-1]) * len(files))
    shortest, longest = min(map(len, waves)), max(map(len, waves))
    if longest - shortest > SLACK * rate:
        raise BadSample(
            "bad_media",
            f"{name} has files that end at different times, after {shortest / rate:.1f} s and "
            "later; list the channels of one recording, or make each a sound by itself",
        )
    return np.stack([np.pad(wave, (0, longest - len(wave))) for wave in waves])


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


def _soundfile_header(file: BinaryIO) -> soundfile.SoundFile | None:
    if file.read(4) not in _SOUNDFILE_MAGIC:
        return None
    file.seek(0)
    try:
        with soundfile.SoundFile(file) as header:
            return header
    except soundfile.SoundFileError:
        return None


def _is_chained(file: BinaryIO) -> bool:
    """Whether it is an Ogg file in which a second stream begins. libsndfile reads only one."""
    file.seek(0)
    return file.read(4) == b"OggS" and b"OggS\0\2" in file.read()


def _with_soundfile(
    file: BinaryIO, start: float, seconds: float, mix: Downmix
) -> tuple[Wave, int] | None:
    """None leaves the file to FFmpeg."""
    magic = file.read(4)
    if magic == b"OggS" and _is_chained(file):
        return None
    # It silently shortens an MP3 or skips its damaged frames, which only a count of all can show.
    if (mp3 := magic not in _SOUNDFILE_MAGIC) and not declares_mp3_length(file):
        return None
    file.seek(0)
    try:
        with soundfile.SoundFile(file) as sound:
            span = sample_range(start, seconds, sound.samplerate)
            wanted = max(0, min(sound.frames, span.stop) - span.start)
            if mp3 and (sound.format != "MP3" or wanted != sound.frames):
                return None
            if 0 < sound.frames <= span.start:
                raise faults.clip_outside(file.name, start)
            faults.require_sane_sound(file.name, wanted * sound.channels)
            if span.start:
                sound.seek(span.start)
            if sound.subtype == "PCM_16":  # The same values, but numpy converts them faster.
                frames = sound.read(wanted, "int16", always_2d=True) * np.float32(2**-15)
            else:
                frames = sound.read(wanted, "float32", always_2d=True)
    except soundfile.SoundFileError:
        return None
    return (mix(frames.T), sound.samplerate) if 0 < len(frames) == wanted else None
