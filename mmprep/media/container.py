"""Opening video and audio containers with FFmpeg, safely."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

import av
from av.container import InputContainer
from av.stream import Stream

from mmprep.media import faults

# Left alone, FFmpeg follows playlists to other files and hosts, and renders text as video.
_OPTIONS = {
    "protocol_whitelist": "none",
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,gif,ogg,mp3,wav,flac,aac",
}


class _Content:
    """A file without its name, so that FFmpeg goes by content alone."""

    def __init__(self, file: BinaryIO) -> None:
        self.read, self.tell, self._seek = file.read, file.tell, file.seek

    def seek(self, offset: int, whence: int = 0) -> int:
        try:
            return self._seek(offset, whence)
        except OSError as error:  # A damaged header can point anywhere.
            if error.errno != errno.EINVAL:
                raise
            return -errno.EINVAL


def demux(container: InputContainer, stream: Stream | None) -> Iterator[Any]:
    """The packets that hold data, of one stream or of all."""
    # At the end of a file in which a stream appeared late (MPEG-TS), av fails to look that up.
    with suppress(IndexError):
        for packet in container.demux(stream) if stream else container.demux():
            if packet.size:
                yield packet


@contextmanager
def open_container(file: BinaryIO, kind: str) -> Iterator[InputContainer]:
    """FFmpeg's errors inside the block become rejects too."""
    file.seek(0)
    try:
        container = av.open(
            _Content(file), "r", container_options=dict(_OPTIONS), metadata_errors="replace"
        )
    except av.FFmpegError:
        file.seek(0)
        raise faults.not_a(kind, file.name, file.read(64)) from None
    with container, rejecting(file.name):
        yield container


@contextmanager
def rejecting(name: str) -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise faults.damaged(name, error.strerror) from None
