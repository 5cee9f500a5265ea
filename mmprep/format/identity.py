"""What a sample is known by when its dataset grows, is reordered or moves.

The validation split is drawn from this, so a change here moves users' samples across it.
"""

import posixpath
import re
from collections.abc import Iterator

from mmprep import storage
from mmprep.sample import Sample, Text

_HUB_SNAPSHOT = re.compile(r".*/snapshots/[0-9a-f]{40}/")
_PROMPT = 256
"""Characters. They only tell apart the samples of a dataset whose ids repeat."""


def identity_of(sample: Sample) -> int:
    """32 bits: of its first media file, or else its id and prompt, or else all its text."""
    if file := next(sample.files(), None):
        name = file.digest or (
            portable_name(file.path, sample.source) if file.crc32 is None else ""
        )
        return storage.crc32(name.encode(), file.crc32 or 0)
    if (given := own_id(sample)) is None:
        return storage.crc32("\0".join(_texts(sample)).encode())
    return storage.crc32(f"{given}\0{next(_texts(sample), '')[:_PROMPT]}".encode())


def own_id(sample: Sample) -> str | None:
    """None if the record had none, and so was named after its place in its file."""
    numbered = f"{sample.source.rpartition('/')[2]}:{sample.record}"
    return None if numbered in (sample.id, sample.id.rpartition("#")[0]) else sample.id


def seed_of(sample: Sample) -> str:
    """For its random draws, such as frames."""
    text = storage.crc32("\0".join(_texts(sample)).encode())
    return f"{identity_of(sample)} {text} {own_id(sample)}"


def _texts(sample: Sample) -> Iterator[str]:
    turns = [*sample.messages, *(sample.chosen or ()), *(sample.rejected or ())]
    return (p.text for t in turns if t.role != "system" for p in t.content if type(p) is Text)


def portable_name(path: str, source: str) -> str:
    """Without the folders that it shares with its annotation file, or the Hub's commit.

    >>> portable_name("/data/coco/images/1.jpg", "/data/coco/annotations/train.json")
    'images/1.jpg'
    """
    if "/snapshots/" in path and (snapshot := _HUB_SNAPSHOT.match(path)):
        return path[snapshot.end() :]
    return path[posixpath.commonprefix([path, source]).rfind("/") + 1 :]
