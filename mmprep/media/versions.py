"""What a sample's media is known by, from one run to the next."""

from contextlib import suppress
from functools import lru_cache

import msgspec
import xxhash

from mmprep import storage
from mmprep.errors import BadSample
from mmprep.format.identity import portable_name
from mmprep.format.media_store import KEY_SIZE
from mmprep.sample import Media, files_of

_MOST_HASHED = 16 << 20
"""Bytes of a local file that is known by its content. Decoding may read little of a larger one."""
_PLACE = ("path", "offset", "written", "frames", "channels")
_encode = msgspec.msgpack.Encoder().encode


def key_of(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(_encode(value))[:KEY_SIZE]


def source_of(media: Media, annotations: str) -> int:
    """Equal wherever the same clip or page of one file is shown, whatever that file holds now."""
    file = files_of(media)[0]
    name = file.digest or file.crc32 or (portable_name(file.path, annotations), file.offset)
    shown = getattr(media, "clip", None), getattr(file, "page", None)
    return xxhash.xxh3_64_intdigest(_encode((name, shown)))


def version_of(path: str) -> storage.MediaVersion:
    """Of a file, or of all the frames in a folder. It reads none of them."""
    if not (version := storage.media_version(path)).is_folder:
        return version
    names = storage.names_in(path)
    paths = [storage.join(path, name) for name in names]
    frames = list(storage.each(storage.media_version, paths, path))
    newest = max((frame.modified for frame in frames), default=0)
    return storage.MediaVersion(key_of([names, [frame.tag for frame in frames]]), newest)


def content_of(media: Media) -> object:
    """All that decoding it depends on. A small file stays the same when it is touched or moved."""
    files = files_of(media)
    alone = len({(file.path, file.offset) for file in files}) == 1
    contents = [(_selection(file), _file_content(file, alone)) for file in files]
    return contents if files[0] is media else (_selection(media), contents)


def _selection(media: Media) -> object:
    fields = [getattr(media, name) for name in media.__struct_fields__ if name not in _PLACE]
    return type(media).__name__, fields


def _file_content(file: Media, may_read: bool) -> object:
    if file.digest:
        return None
    version = version_of(file.path)
    size = file.size or version.local_size or 0
    is_bounded = version.local_size is not None and (file.size or file.offset is None)
    if may_read and is_bounded and size <= _MOST_HASHED:
        with suppress(BadSample):  # Its decoder says so in better words.
            return _hashed(file.path, file.offset, file.size, version.tag)
    return storage.real(file.path) if may_read else file.path, file.offset, version.tag


@lru_cache(256)
def _hashed(path: str, offset: int | None, size: int | None, version: str) -> bytes:
    with storage.open_media(path, offset, size) as file:
        return xxhash.xxh3_128_digest(file.read())
