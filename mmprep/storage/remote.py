"""Object storage, through fsspec. Credentials and endpoints come from its usual configuration."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from mmprep.errors import SettingsError
from mmprep.storage.retry import with_retries

T = TypeVar("T")


@cache
def _system(scheme: str, process: int) -> Any:
    """One for each process, since a connection does not survive a fork."""
    import fsspec

    try:
        # By its scheme alone: fsspec would read `::` in a path as a chain to another system.
        return fsspec.filesystem(scheme, use_listings_cache=False, skip_instance_cache=True)
    except (ImportError, ValueError) as error:
        hint = "pip install 'mmprep[s3]'" if scheme == "s3" else "install its fsspec package"
        raise SettingsError(f"{scheme}:// cannot be used ({error}); {hint}") from None


def call(url: str, action: Callable[[Any], T]) -> T:
    """`action` is given the URL's file system, and may be repeated."""
    system = _system(url.partition("://")[0], os.getpid())
    return with_retries(lambda: action(system), url, remote=True)


def info(url: str) -> dict[str, Any] | None:
    try:
        return call(url, lambda system: _info(system, url))
    except (FileNotFoundError, NotADirectoryError):
        return None


def _info(system: Any, url: str) -> dict[str, Any]:
    try:
        return dict(system.info(url))
    except FileNotFoundError as error:
        # Over HTTP, fsspec calls every failure a missing file, and keeps the truth as the cause.
        cause = error.__cause__
        if url.startswith("http") and cause and getattr(cause, "status", 0) not in (404, 410):
            raise ConnectionError(repr(cause)) from None
        raise


def entries(url: str) -> tuple[list[str], list[str]]:
    """The names of the folders and of the files in a folder."""
    try:
        listed = call(url, lambda system: system.ls(url, detail=True))
    except (FileNotFoundError, NotADirectoryError):
        return [], []
    folder = url.partition("://")[2].strip("/")
    names: tuple[set[str], set[str]] = set(), set()
    for entry in listed:
        if (path := entry["name"].rstrip("/")).rpartition("://")[2].strip("/") != folder:
            names[entry["type"] != "directory"].add(path.rpartition("/")[2])
    return sorted(names[0]), sorted(names[1])


def read(url: str, start: int, end: int | None) -> bytes:
    return call(url, lambda system: bytes(system.cat_file(url, start=start, end=end)))
