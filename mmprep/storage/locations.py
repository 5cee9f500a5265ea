"""Paths and URLs as text. Nothing here touches storage."""

import os.path
import re
from urllib.parse import unquote

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_HOST = re.compile(r"[\w.:@\[\]-]*")


def is_remote(location: str) -> bool:
    return "://" in location and _URL.match(location) is not None


def absolute(location: str) -> str:
    """
    >>> absolute("s3://bucket/a/./b/../c/"), absolute("s3://a/../b"), absolute("file:///a/")
    ('s3://bucket/a/c', 's3://a/b', '/a')
    """
    if not is_remote(location := location.removeprefix("file://")):
        return os.path.abspath(location)
    scheme, _, rest = location.partition("://")
    host, _, path = rest.partition("/")
    path = path if "?" in path else os.path.normpath("/" + path.lstrip("/"))
    return f"{scheme}://{host}/{path.lstrip('/')}".removesuffix("/")


def lies_under(url: str, beginnings: tuple[str, ...]) -> bool:
    """Whether a well-formed URL has one of these beginnings, as a server would read it.

    >>> [lies_under(f"s3://a/b/{rest}", ("s3://a/b/",)) for rest in ("c..d", "%2e%2e/c", "../c?d")]
    [True, False, False]
    """
    steps = re.split(r"[/\\]", unquote(url))
    return url.startswith(beginnings) and ".." not in steps and bool(_HOST.fullmatch(steps[2]))


def join(first: str, *rest: str) -> str:
    """Like `os.path.join`: a full path or URL replaces what came before it."""
    for name in rest:
        first = name if is_remote(name) else os.path.join(first, name)
    return first


def relative(location: str, start: str) -> str | None:
    """None unless both are local, or on one host or in one bucket.

    >>> relative("s3://a/b/c", "s3://a/b/d"), relative("s3://a/b", "s3://b/b")
    ('../c', None)
    """
    roots = {tuple(place.split("/")[:3]) * is_remote(place) for place in (location, start)}
    return os.path.relpath(f"/{location}", f"/{start}") if len(roots) == 1 else None


def is_allowed(location: str, beginnings: tuple[str, ...]) -> bool:
    """Whether media may be read there: any path may, and a URL that `lies_under` one of these."""
    return not is_remote(location) or lies_under(location, beginnings)
