"""--dedup. Repeats are found while planning, so that parts stay independent of each other."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import accumulate, groupby, pairwise
from operator import itemgetter

import msgspec
import numpy as np
from numpy.typing import NDArray

from mmprep import storage
from mmprep.errors import BadSample
from mmprep.ingest.locate.paths import MediaLocator
from mmprep.ingest.parse import ParsedRecord, RecordParser, batches
from mmprep.ingest.plan import IngestPart
from mmprep.sample import Media

MediaIdentity = Callable[[str, int | None, int | None], object]
"""What media is compared by, given its path and the offset and size of its byte range."""

_encode = msgspec.json.Encoder(order="deterministic").encode


def mark_repeats(
    parts: Sequence[IngestPart],
    parser: RecordParser,
    locator: Callable[[IngestPart], MediaLocator],
) -> list[IngestPart]:
    """Two passes: a file is read only if its size and its record's text equal another's."""
    spans = list(pairwise(accumulate((part.count for part in parts), initial=0)))
    suspects = np.ones(sum(part.count for part in parts), bool)
    later = suspects
    for identify in (_size, lru_cache(4096)(_content)):
        keys = np.zeros(len(suspects), "S16")
        for part, (start, end) in zip(parts, spans, strict=True):
            if len(places := np.flatnonzero(suspects[start:end])):
                candidates = replace(part, rows=[part.rows[place] for place in places.tolist()])
                for index, key in _keys(candidates, parser, locator(part), identify):
                    keys[start + places[index]] = key
        suspects, later = _shared(keys)
    return [
        replace(part, repeats=np.asarray(part.rows, np.int64)[later[start:end]])
        for part, (start, end) in zip(parts, spans, strict=True)
    ]


def _shared(keys: NDArray[np.bytes_]) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Which keys occur more than once, and which have occurred before. An empty one is no key.

    >>> [mask.astype(int).tolist() for mask in _shared(np.array([b"b", b"", b"a", b"", b"b"]))]
    [[1, 0, 0, 0, 1], [0, 0, 0, 0, 1]]
    """
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]
    same = (ordered[1:] == ordered[:-1]) & (ordered[1:] != b"")
    shared, later = np.zeros((2, len(keys)), bool)
    shared[order[:-1][same]] = shared[order[1:][same]] = later[order[1:][same]] = True
    return shared, later


def _keys(
    part: IngestPart, parser: RecordParser, locator: MediaLocator, identify: MediaIdentity
) -> Iterator[tuple[int, bytes]]:
    """Each record's position among the part's rows, and its key."""
    places, left_out, rows = list[int](), Counter[str](), 0

    def records() -> Iterator[ParsedRecord]:
        nonlocal rows
        for _, samples in groupby(parser.parse(part, left_out), lambda parsed: parsed[0].record):
            place, rows = rows + left_out.total(), rows + 1
            for parsed in samples:
                places.append(place)
                yield parsed

    def sample_keys() -> Iterator[tuple[int, bytes]]:
        key = partial(_key, locator=locator, identify=identify)
        for batch in batches(records()):
            yield from zip(places, storage.each(key, batch, locator.roots[0]), strict=True)
            places.clear()

    # A row of timed captions has several samples, and is a repeat only as a whole.
    for place, found in groupby(sample_keys(), itemgetter(0)):
        keys = b"".join(key for _, key in found)
        yield place, keys if len(keys) <= 16 else hashlib.blake2b(keys, digest_size=16).digest()


def _key(parsed: ParsedRecord, locator: MediaLocator, identify: MediaIdentity) -> bytes:
    """A hash of what a model would be shown. Empty for a record that is going to be rejected."""
    sample, context, bad = parsed
    if bad:
        return b""
    held = {id(ref.media): ref.data for ref in context.references if ref.data is not None}
    try:
        for reference in context.references:
            if reference.data is None:
                locator.locate(reference)
        for media in {id(file): file for file in sample.files()}.values():
            found: object = media.path, media.offset  # A URL, or a folder of frames.
            if (data := held.get(id(media))) is not None:
                found = len(data) if identify is _size else hashlib.sha256(data).hexdigest()
            elif not locator.is_foreign(media.path):
                found = identify(media.path, media.offset, media.size) or found
            media.path, media.offset, media.size, media.digest = str(found), None, None, None
            media.crc32 = None
        for media in sample.media():
            media.written = None
    except BadSample:
        return b""
    if context.asked is not None:  # Whichever prompt of the pool it has drawn.
        for turn in sample.messages:
            if turn.role == "user":
                turn.content = [part for part in turn.content if isinstance(part, Media)]
    shown = sample.messages, sample.chosen, sample.rejected, sample.tools, context.asked
    return hashlib.blake2b(_encode(shown), digest_size=16).digest()


def _size(path: str, _: int | None, size: int | None) -> int | None:
    return size or storage.file_size(path)


def _content(path: str, offset: int | None, size: int | None) -> str | None:
    if storage.file_size(path) is None:
        return None
    with storage.open_media(path, offset, size) as file:
        digest = hashlib.sha256()
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
