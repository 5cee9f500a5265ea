"""Bytes in and out. Every other module goes through here, with a path or an fsspec URL."""

from mmprep.storage.files import (
    each,
    free_bytes,
    glob,
    make_folder,
    move,
    remove,
    remove_if_empty,
    remove_tree,
    sizes_in,
    version_of,
)
from mmprep.storage.locations import absolute, is_remote, join, lies_under
from mmprep.storage.locks import locked
from mmprep.storage.reading import (
    content_digest,
    expect,
    open_file,
    read,
    read_into,
    read_range,
)
from mmprep.storage.retry import StorageError, watch
from mmprep.storage.writer import Bytes, Writer, crc32, file_crc32
from mmprep.storage.zips import (
    exists,
    file_size,
    folders_in,
    in_zip,
    is_folder,
    media_size,
    names_in,
    open_media,
    walk,
)

__all__ = [
    "Bytes",
    "StorageError",
    "Writer",
    "absolute",
    "content_digest",
    "crc32",
    "each",
    "exists",
    "expect",
    "file_crc32",
    "file_size",
    "folders_in",
    "free_bytes",
    "glob",
    "in_zip",
    "is_folder",
    "is_remote",
    "join",
    "lies_under",
    "locked",
    "make_folder",
    "media_size",
    "move",
    "names_in",
    "open_file",
    "open_media",
    "read",
    "read_into",
    "read_range",
    "remove",
    "remove_if_empty",
    "remove_tree",
    "sizes_in",
    "version_of",
    "walk",
    "watch",
]
