"""From a sample's reference to the bytes that it names, in a file or a Kaldi archive."""

import hashlib
import io
import posixpath
import re
from contextlib import ExitStack
from functools import lru_cache
from typing import IO, BinaryIO

from mmprep import storage
from mmprep.errors import BadSample, RunError
from mmprep.format.manifest import REMAKE, digest
from mmprep.sample import Audio, Image, Media, TimeRange, Video

_WINDOW = 1 << 16
_MOST_HELD = 4 << 20
"""Bytes of media that are checked and decoded from one read."""
_MOVED = re.compile(r"media-\d+\.bin")


class HeldImage(Image):
    """This and the next two are in memory. Their `path` only names them in messages."""

    data: bytes = b""


class HeldVideo(Video):
    data: bytes = b""


class HeldAudio(Audio):
    data: bytes = b""


def open_source(source: Media | str) -> BinaryIO:
    """A whole file, a range of one, or an entry of a Kaldi archive."""
    if isinstance(source, str):
        return storage.open_media(source)
    if isinstance(source, HeldImage | HeldVideo | HeldAudio):
        held = io.BytesIO(source.data)
        held.name = source.path
        return held
    size = source.size
    if source.offset is not None and size is None:
        size = kaldi_waveform_size(source.path, source.offset)
    file = storage.open_media(source.path, source.offset, size)
    moved = source.digest and _MOVED.fullmatch(posixpath.basename(source.path))
    if not (size and (moved or source.crc32 is not None)):
        return file
    if size <= _MOST_HELD:
        with file as stored:
            file = io.BytesIO(stored.read())
            file.name = stored.name
    with ExitStack() as stack:
        stack.enter_context(file)
        if not moved and range_checksum(file, 0, size) != source.crc32:
            raise changed_since_ingest(source)
        if moved and _moved_digest(source, file, size) != source.digest:
            raise RunError(
                f"{source.path} is damaged: its media at byte {source.offset} fails its check; "
                f"{REMAKE}"
            )
        stack.pop_all()
    file.seek(0)
    return file


def range_checksum(file: IO[bytes], offset: int, size: int) -> int:
    """The CRC32 of a range, or of 64 KiB at the start, middle and end of one that is larger."""
    if size <= 3 * _WINDOW:
        file.seek(offset)
        return storage.crc32(file.read(size))
    checksum = 0
    for start in (0, (size - _WINDOW) // 2, size - _WINDOW):
        file.seek(offset + start)
        checksum = storage.crc32(file.read(_WINDOW), checksum)
    return checksum


def changed_since_ingest(source: Media) -> BadSample:
    return BadSample(
        "bad_media",
        f"{name_of(source)} is not what ingest found there, so the archive has changed; "
        "restore it, or ingest again with --overwrite",
    )


def media_digest(file: IO[bytes]) -> str:
    """Of all its bytes: the `digest` of media that ingest moves."""
    file.seek(0)
    return str(hashlib.file_digest(file, "sha256").hexdigest()[:32])  # type: ignore[call-overload]


def _moved_digest(source: Media, file: BinaryIO, size: int) -> str:
    if size <= _MOST_HELD:
        return media_digest(file)
    return _digest_at(source.path, source.offset, size, storage.version_of(source.path))


@lru_cache(1024)
def _digest_at(path: str, offset: int | None, size: int, version: str) -> str:
    """Remembered, since a long video is opened for each of its clips."""
    with storage.open_media(path, offset, size) as file:
        return media_digest(file)


def name_of(source: Media) -> str:
    """For messages."""
    if isinstance(source, Video) and source.frames:
        return f"the list of frames from {name_of(source.frames[0])}"
    if isinstance(source, Audio) and source.channels:
        return f"the list of channels from {name_of(source.channels[0])}"
    return source.path if source.offset is None else f"{source.path}:{source.offset}"


def clip_bounds(clip: TimeRange | None, name: str) -> tuple[float, float]:
    """Start and end in seconds. The end may be infinite."""
    start, end = clip or (0.0, None)
    end = float("inf") if end is None else end
    if not 0 <= start < end:
        raise BadSample(
            "bad_record", f"the clip of {name} runs from {start} to {end} s; give 0 <= start < end"
        )
    return start, end


_FEATURES = re.compile(rb"\0B(CM\d?|[FD][MV]) |\s*\[")


def kaldi_waveform_size(path: str, offset: int) -> int:
    """The length of the WAV file that an archive holds at `offset`."""
    with storage.open_media(path) as file:
        end = file.seek(0, 2)
        file.seek(min(offset, end))
        head = file.read(12)
    where = f"{path}:{offset}"
    if _FEATURES.match(head):
        raise BadSample(
            "bad_media",
            f"{where} is a Kaldi feature matrix, not a waveform; list the sounds of wav.scp",
        )
    size = 8 + int.from_bytes(head[4:8], "little")
    if len(head) == 12 and (head[:4], head[8:]) != (b"RIFF", b"WAVE"):
        raise BadSample(
            "bad_media", f"no WAV begins at {where}, but {head!r}; take the offset from its .scp"
        )
    if offset + max(size, 12) > end:
        raise BadSample("truncated_media", f"{where} ends after the archive does; fetch it again")
    return size


def reference_of(media: Media) -> str:
    """Equal for all uses of the same bytes, whichever clip of them they show."""
    if isinstance(media, Video) and media.frames:
        frames = list(dict.fromkeys(map(reference_of, media.frames)))
        return frames[0] if len(frames) == 1 else digest(frames)
    if isinstance(media, Audio) and media.channels:
        return digest(list(map(reference_of, media.channels)))
    return media.digest or digest([posixpath.normpath(media.path), media.offset])
