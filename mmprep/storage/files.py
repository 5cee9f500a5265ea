"""Listing, inspecting, moving and removing files and folders."""

import errno
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from glob import iglob
from itertools import islice
from typing import NamedTuple, TypeVar

from mmprep.errors import RunError
from mmprep.storage import remote
from mmprep.storage.locations import is_remote, join
from mmprep.storage.retry import with_retries

T = TypeVar("T")
R = TypeVar("R")

_THREADS = 16
_FEW_ZIPS = 4
# Faults of the path itself. Others (EIO, ESTALE) may be transient.
_NO_SUCH_PATH = {errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP, errno.EACCES}


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except ValueError:  # It holds a NUL, or characters that no file name has in this locale.
        return None
    except OSError as error:
        if error.errno in _NO_SUCH_PATH:
            return None
        raise


def _kind_and_size(location: str) -> tuple[int, int]:
    """The kind of file, as in `stat`, and its size. Kind 0 means that there is none."""
    if is_remote(location):
        if (found := remote.info(location)) is None:
            return 0, 0
        if found["type"] == "directory":
            return stat.S_IFDIR, 0
        if found["size"] is None:
            raise RunError(f"the server of {location} gives no sizes; copy the files from it first")
        return stat.S_IFREG, found["size"]
    try:
        status = _status(location)  # Most look-ups are this one, and should cost no more.
    except OSError:
        status = with_retries(lambda: _status(location), location)
    return (stat.S_IFMT(status.st_mode), status.st_size) if status else (0, 0)


def file_size(location: str) -> int | None:
    """The size of a regular file; None if there is no such file."""
    kind, size = _kind_and_size(location)
    return size if kind == stat.S_IFREG else None


def version_of(location: str) -> str:
    """Changes when the file does, without reading it."""
    if is_remote(location):
        return _remote_tag(remote.info(location) or {})
    status = with_retries(lambda: _status(location), location)
    return f"{status.st_size} {status.st_mtime_ns}" if status else ""


def _remote_tag(found: Mapping[str, object]) -> str:
    return str([found.get(key) for key in ("size", "ETag", "etag", "mtime")])


class MediaVersion(NamedTuple):
    tag: str
    """Changes when the file does. Empty if there is none."""
    modified: int = 0
    """In nanoseconds, where that is known."""
    local_size: int | None = None
    is_folder: bool = False


def media_version(location: str) -> MediaVersion:
    """Unlike `version_of`, it also tells a file of equal size that was given the old one's time."""
    if is_remote(location):
        found = remote.info(location) or {}
        tag = _remote_tag(found) if found else ""
        return MediaVersion(tag, is_folder=found.get("type") == "directory")
    try:
        status = _status(location)
    except OSError:
        status = with_retries(lambda: _status(location), location)
    if status is None:
        return MediaVersion("")
    tag = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return MediaVersion(tag, status.st_mtime_ns, status.st_size, stat.S_ISDIR(status.st_mode))


def real(location: str) -> str:
    """Through any symbolic links."""
    return location if is_remote(location) else os.path.realpath(location)


def changed_after(location: str, other: str) -> bool:
    """Whether one local file was written later than another. False if that cannot be told."""
    if is_remote(location) or is_remote(other):
        return False
    first, second = _status(location), _status(other)
    return bool(first and second and first.st_mtime_ns > second.st_mtime_ns)


def exists(location: str) -> bool:
    return bool(_kind_and_size(location)[0])


def is_folder(location: str) -> bool:
    return _kind_and_size(location)[0] == stat.S_IFDIR


def names_in(folder: str) -> list[str]:
    if is_remote(folder):
        return sorted(name for names in remote.entries(folder) for name in names)
    return sorted(os.listdir(folder)) if is_folder(folder) else []


def sizes_in(folder: str) -> dict[str, int]:
    """File sizes by name on object storage, which lists a thousand a request. Elsewhere empty."""
    if not is_remote(folder) or folder.startswith("http"):
        return {}
    with suppress(FileNotFoundError):
        listed = remote.call(folder, lambda system: system.ls(folder, detail=True))
        return {entry["name"].rpartition("/")[2]: entry["size"] for entry in listed}
    return {}


def glob(pattern: str) -> list[str]:
    if is_remote(pattern):
        return sorted(remote.urls(pattern, lambda system: system.glob(pattern)))
    return sorted(iglob(pattern, recursive=True))


def walk(root: str, seen: set[str] | None = None) -> Iterator[tuple[str, list[str], list[str]]]:
    """Like `os.walk`, but sorted, without hidden names, and through each linked folder once."""
    seen = set() if seen is None else seen
    if is_remote(root):
        inner, files = remote.entries(root)
    elif (real := os.path.realpath(root)) in seen or not is_folder(root):
        return
    else:
        seen.add(real)
        inner, files = [], []
        with os.scandir(root) as entries:
            for entry in entries:
                (inner if entry.is_dir() else files).append(entry.name)
    inner, files = (sorted(name for name in names if name[:1] != ".") for names in (inner, files))
    yield root, inner, files
    for name in inner:
        yield from walk(join(root, name), seen)


def folders_in(folder: str, most: int) -> list[str]:
    """The visible folders and a few zips among a local folder's first `most` entries."""
    with suppress(OSError), os.scandir(folder) as entries:
        visible = [entry for entry in islice(entries, most) if entry.name[0] != "."]
        zips = sorted(entry.path for entry in visible if entry.name.endswith(".zip"))
        return sorted({*zips[:_FEW_ZIPS], *(entry.path for entry in visible if entry.is_dir())})
    return []


def each(action: Callable[[T], R], items: Iterable[T], location: str) -> Iterator[R]:
    """`map`, for an action that mostly waits for `location`. If that is remote, several at once."""
    if not is_remote(location):
        yield from map(action, items)
        return
    waiting = iter(items)
    with ThreadPoolExecutor(_THREADS) as pool:
        while batch := list(islice(waiting, 16 * _THREADS)):
            yield from pool.map(action, batch)


def free_bytes(folder: str) -> int | None:
    """None where there is no known bound."""
    usage = None if is_remote(folder) else shutil.disk_usage(folder)
    return usage.free if usage and usage.total else None


def make_folder(location: str) -> None:
    if not is_remote(location):
        os.makedirs(location, exist_ok=True)


def move(source: str, target: str) -> None:
    """A file appears at `target` whole or not at all. A local target shares its disk."""
    if is_remote(source):
        remote.call(target, lambda system: system.cp_file(source, target))
        remove(source)
    elif is_remote(target):
        remote.call(target, lambda system: system.put_file(source, target))
        os.remove(source)
    else:
        make_folder(os.path.dirname(target))
        os.replace(source, target)


def remove(location: str) -> None:
    with suppress(FileNotFoundError):
        if is_remote(location):
            remote.call(location, lambda system: system.rm_file(location))
        else:
            os.remove(location)


def remove_if_empty(folder: str) -> None:
    with suppress(OSError):
        os.rmdir(folder)


def remove_tree(location: str) -> None:
    with suppress(FileNotFoundError):
        if is_remote(location):
            # Not `rm`, which would take brackets in the name for a glob.
            found = remote.urls(location, lambda system: system.find(location))
            list(each(remove, found, location))
        else:
            shutil.rmtree(location)
