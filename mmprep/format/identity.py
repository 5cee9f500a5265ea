"""What a sample is known by when its dataset grows, is reordered or moves.

The validation split is drawn from this, so a change here moves users' samples across it.
"""

import posixpath
import re

from mmprep import storage
from mmprep.sample import Sample, Text

_HUB_SNAPSHOT = re.compile(r".*/snapshots/[0-9a-f]{40}/")
_PROMPT = 256
"""Characters. They only tell apart the samples of a dataset whose ids repeat."""


def identity_of(sample: Sample) -> int:
    """32 bits: of its first media file, or else its id and prompt, or else all its text."""
    if file := next(sample.files(), None):
        name = file.digest or (_portable(file.path, sample.source) if file.crc32 is None else "")
        return storage.crc32(name.encode(), file.crc32 or 0)
    turns = [*sample.messages, *(sample.chosen or ()), *(sample.rejected or ())]
    texts = (p.text for t in turns if t.role != "system" for p in t.content if type(p) is Text)
    numbered = f"{sample.source.rpartition('/')[2]}:{sample.record}"
    if numbered in (sample.id, sample.id.rpartition("#")[0]):  # The record had no id.
        return storage.crc32("\0".join(texts).encode())
    return storage.crc32(f"{sample.id}\0{next(texts, '')[:_PROMPT]}".encode())


def _portable(path: str, source: str) -> str:
    """Without the folders that it shares with its annotation file, or the Hub's commit.

    >>> _portable("/data/coco/images/1.jpg", "/data/coco/annotations/train.json")
    'images/1.jpg'
    """
    if "/snapshots/" in path and (snapshot := _HUB_SNAPSHOT.match(path)):
        return path[snapshot.end() :]
    return path[posixpath.commonprefix([path, source]).rfind("/") + 1 :]
