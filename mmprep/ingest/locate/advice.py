"""Finding the flags that would have found missing media."""

import glob
import os.path
import re
import shlex
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import TypeVar

from msgspec.structs import replace as changed

from mmprep import storage
from mmprep.errors import BadSample
from mmprep.format.rejects import Reject
from mmprep.ingest.inputs.captions import items_in
from mmprep.ingest.locate.paths import MediaLocator, MediaReference, portable
from mmprep.ingest.plan import IngestPart

T = TypeVar("T")

_PARTS_TRIED = 8
_MISSES_TRIED = 40
_MOST_FOLDERS = 1000
_MOST_ENTRIES = 2000
"""How many entries of a folder are looked at. A larger one holds media, not further folders."""
_DEPTH = 3
_MOST_TRIES = 5


@dataclass(frozen=True)
class MissingMedia:
    reference: MediaReference
    locator: MediaLocator

    @property
    def steps(self) -> list[str]:
        path = re.sub(r"(?<=\.ark):\d+$", "", portable(self.reference.media.path))
        return (path.partition("?")[0] if storage.is_remote(path) else path).rstrip("/").split("/")

    def found_by(self, locator: MediaLocator) -> bool:
        trial = changed(self.reference, media=changed(self.reference.media))
        try:
            locator.locate(trial)
        except BadSample as error:
            return error.reason != "missing_media"
        return not locator.is_foreign(trial.media.path)


def advise(
    parts: Sequence[IngestPart],
    rejects: Iterable[Reject],
    references: Callable[[IngestPart], Iterable[tuple[int, list[MediaReference]]]],
    locator: Callable[[IngestPart], MediaLocator],
) -> list[str]:
    """Reads some of the rejected records again. `references` gives each record's, by number."""
    missed, unfit = dict[str, list[int]](), ""
    for reject in islice(rejects, 100_000):
        if reject.reason == "bad_record" and not unfit:
            unfit = reject.source
        if reject.reason in ("missing_media", "remote_media"):
            missed.setdefault(reject.source, []).append(reject.record)
    holders = []
    for part in reversed(parts):  # Each takes the records from its first one on.
        numbers = missed.get(part.chunk.source.name, [])
        if records := set(numbers[(at := bisect_left(numbers, part.chunk.first)) :]):
            holders.append((part, records))
            del numbers[at:]
    misses, starts = list[MissingMedia](), list[str]()
    for part, records in _spread(holders[::-1], _PARTS_TRIED):
        tried = set(_spread(sorted(records), _MISSES_TRIED))
        found = [r for number, each in references(part) if number in tried for r in each[:4]]
        candidates = [
            MissingMedia(reference, locator(part)) for reference in found if not reference.data
        ]
        misses += [miss for miss in candidates if not miss.found_by(miss.locator)]
        starts += [*part.chunk.source.roots, os.path.dirname(part.chunk.source.name)]
    starts = [
        folder for folder in dict.fromkeys([*starts, storage.absolute("")]) if folder[:1] == "/"
    ]
    flags = _flags(_spread(misses, _MISSES_TRIED), starts) if misses else []
    return flags + _captions_beside(unfit)


def _captions_beside(source: str) -> list[str]:
    """A stray file that was taken for annotations hides the caption files in its folder."""
    folder = os.path.dirname(source)
    if source[:1] != "/" or source == storage.join(folder, "*"):
        return []
    items, _ = items_in(folder, storage.names_in(folder)[:_MOST_ENTRIES])
    if (captioned := sum("txt" in item.files for item in items)) < 2:
        return []
    pattern = shlex.quote(storage.join(glob.escape(folder), "*.txt"))
    return [f"{captioned:,} or more media files there have a caption file; {pattern} reads those"]


def _spread(items: list[T], most: int) -> list[T]:
    return items[:: -(-len(items) // most) or 1]


def _flags(misses: Sequence[MissingMedia], starts: Sequence[str]) -> list[str]:
    """Lines that suggest flags. Each flag is first tried on the missing files."""
    folders = list(islice(_folders_near(starts), _MOST_FOLDERS))
    lines, left, failures, strays = list[str](), list(misses), 0, False
    while left and failures < _MOST_TRIES and len(lines) < _MOST_TRIES:
        options = list(islice(_options(left[0], folders), 8))
        fixed = {option: [miss for miss in left if _fixes(option, miss)] for option in options}
        # One file of the right name in some other folder may well be another picture.
        alone = len(options) == 1 and _distinct(misses) == 1
        likely = [o for o in options if _distinct(fixed[o]) >= (2 if o[0] and not alone else 1)]
        if not likely:
            failures += 1
            strays |= len(options) == 1 and not left[0].locator.names
            left.append(left.pop(0))
            continue
        old, new = best = max(likely, key=lambda option: len(fixed[option]))
        left = [miss for miss in left if not _fixes(best, miss)]
        flag = ["--redirect", f"{old}={new}"] if old else ["--media-root", new]
        lines.append(
            f"{shlex.join(flag)} would find {len(fixed[best])} of the {len(misses)} missing "
            "files that were tried"
        )
    if left and strays:
        lines.append("--by-name looks for each file by its name, anywhere under the media roots")
    return lines


def _distinct(misses: Iterable[MissingMedia]) -> int:
    return len({miss.reference.media.path for miss in misses})


def _fixes(option: tuple[str, str], miss: MissingMedia) -> bool:
    old, new = option
    locator = miss.locator
    return miss.found_by(
        replace(locator, rules=[option, *locator.rules]) if old else replace(locator, roots=[new])
    )


def _options(miss: MissingMedia, folders: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Leading folders to replace, or none for a root, and the folder. Longest matches first."""
    steps = miss.steps
    for start in range(max(0, len(steps) - 8), len(steps)):
        old, rest = "/".join(steps[:start]), "/".join(steps[start:])
        if steps[start] and "\0" not in rest and not storage.is_remote(rest):
            for folder in folders:
                if storage.exists(storage.join(folder, rest)):
                    yield old or ("/" if start else ""), folder


def _folders_near(starts: Sequence[str]) -> Iterator[str]:
    """Those below the starts, nearest first, then those below their parents."""
    seen = set()
    parents = [os.path.dirname(start) for start in starts]
    for group in (starts, parents, [os.path.dirname(parent) for parent in parents]):
        waiting = deque((folder, 0) for folder in group)
        while waiting:
            folder, depth = waiting.popleft()
            if folder in seen or folder == os.path.dirname(folder):
                continue
            seen.add(folder)
            yield folder
            if depth < _DEPTH:
                waiting += [(f, depth + 1) for f in storage.folders_in(folder, _MOST_ENTRIES)]
