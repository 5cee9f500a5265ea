"""Object storage, through fsspec. Credentials and endpoints come from its usual configuration."""

import os
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from typing import Any, TypeVar

from mmprep.errors import SettingsError
from mmprep.storage.retry import with_retries

T = TypeVar("T")


def _root(url: str) -> str:
    """
    >>> _root("hdfs://namenode:8020/a/b")
    'hdfs://namenode:8020'
    """
    return "/".join(url.split("/", 3)[:3])


@cache
def _connected(kind: Any, options: tuple[tuple[str, Any], ...], process: int) -> Any:
    """One for each process, since a connection does not survive a fork."""
    from fsspec import asyn

    # Before 2025.3.2, as LLaMA-Factory pins it, a child waits forever for its parent's thread.
    if not hasattr(asyn, "reset_after_fork"):
        os.register_at_fork(after_in_child=asyn.reset_lock)
    return kind(**dict(options), use_listings_cache=False, skip_instance_cache=True)


@lru_cache(1024)
def _system(root: str, process: int) -> Any:
    """For HDFS, SFTP and the like, the host, port and user in a URL choose the system."""
    import fsspec

    scheme = root.partition("://")[0]
    try:
        # Not `url_to_fs`, which would read `::` as a chain to another system.
        kind = fsspec.get_filesystem_class(scheme)
    except (ImportError, ValueError) as error:
        hint = "pip install 'mmprep[s3]'" if scheme == "s3" else "install its fsspec package"
        raise SettingsError(f"{scheme}:// cannot be used ({error}); {hint}") from None
    try:
        return _connected(kind, tuple(kind._get_kwargs_from_urls(root).items()), process)
    except Exception as error:  # Each file system has its own errors.
        raise SettingsError(
            f"{scheme}://{root.partition('://')[2].rpartition('@')[2]} cannot be used "
            f"({type(error).__name__}: {error}); check its host, port and credentials, and that "
            "its client is installed"
        ) from None


def call(url: str, action: Callable[[Any], T]) -> T:
    """`action` is given the URL's file system, and may be repeated."""
    system = _system(_root(url), os.getpid())
    return with_retries(lambda: action(system), url, remote=True)


def urls(url: str, listing: Callable[[Any], Iterable[str]]) -> list[str]:
    """The paths that `listing` gets from the URL's file system, as URLs with the same host."""

    def restored(system: Any) -> list[str]:
        top = system._strip_protocol(f"{_root(url)}/x").removesuffix("x")
        return [
            f"{_root(url)}/{path[len(top) :]}"
            if path.startswith(top)
            else system.unstrip_protocol(path)  # A glob's bucket may be a pattern too.
            for path in listing(system)
        ]

    return call(url, restored)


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
            raise ConnectionError(repr(cause)) from cause
        raise


def entries(url: str) -> tuple[list[str], list[str]]:
    """The names of the folders and of the files in a folder."""
    try:
        listed = call(url, lambda system: system.ls(url, detail=True))
    except (FileNotFoundError, NotADirectoryError):
        return [], []
    folder = _system(_root(url), os.getpid())._strip_protocol(url).strip("/")
    names: tuple[set[str], set[str]] = set(), set()
    for entry in listed:
        if (path := entry["name"].strip("/")) != folder:
            names[entry["type"] != "directory"].add(path.rpartition("/")[2])
    return sorted(names[0]), sorted(names[1])


def read(url: str, start: int, end: int | None) -> bytes:
    # From the start of a file, fsspec's HDFS would open a stream that cannot seek, and seek in it.
    options = {"seekable": True} if url.startswith("hdfs:") else {}
    return call(url, lambda system: bytes(system.cat_file(url, start=start, end=end, **options)))
