"""Which records each part reads."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmprep.errors import SettingsError
from mmprep.format.unselected import LEFT_OUT
from mmprep.ingest.readers.base import AnnotationFile, Chunk
from mmprep.ingest.readers.containers import CONTAINERS
from mmprep.jobs.stage import StagePlan
from mmprep.jobs.tally import Tally, spread_rows

_SHARE = r"\s*(\d{1,9}(?:\.\d{0,20})?|\.\d{1,20}|\d{1,9}/[1-9]\d{0,9})\s*"


@dataclass(frozen=True)
class IngestPart:
    number: int
    chunk: Chunk
    rows: Sequence[int]
    """The positions in the chunk of the records to read."""
    repeats: NDArray[np.int64] | None = None
    """With --dedup, those of the rows that equal an earlier record."""

    @property
    def count(self) -> int:
        return len(self.rows)


def parse_fraction(text: str | None) -> tuple[Fraction, Fraction]:
    """The start and end as exact fractions: in floating point, 0.29 of 100 records would be 28.

    >>> [tuple(map(str, parse_fraction(text))) for text in ("0.29:1/3", "0.5")]
    [('29/100', '1/3'), ('0', '1/2')]
    """
    if match := re.fullmatch(f"(?:{_SHARE}[:,])?{_SHARE}", "1" if text is None else text):
        start, end = Fraction(match[1] or 0), Fraction(match[2])
        if start < end <= 1:
            return start, end
    raise SettingsError(f"--fraction {text!r} is not START:END within 0 to 1, such as 0.25:0.5")


def plan_parts(
    sources: Sequence[AnnotationFile],
    fraction: tuple[Fraction, Fraction],
    limit: int | None,
    check: Callable[[Iterator[Any]], None],
) -> StagePlan[IngestPart]:
    """`check` is given all the records, selected or not, and reads as many as it needs."""
    chunks = [chunk for source in sources for chunk in CONTAINERS[source.container].chunks(source)]
    check(_records(chunks))
    total = sum(chunk.count for chunk in chunks)
    start, end = (math.floor(share * total) for share in fraction)
    end = min(end, start + limit) if limit else end
    parts, passed = list[IngestPart](), 0
    for chunk in chunks:
        if rows := range(max(0, start - passed), min(chunk.count, end - passed)):
            parts.append(IngestPart(len(parts), chunk, rows))
        passed += chunk.count
    tally = Tally(unselected=total - (end - start))
    if tally.unselected:
        tally.notes[f"{LEFT_OUT}--fraction or --limit"] = tally.unselected
    described = {
        (source.name, source.roots): source for source in (*sources, *(c.source for c in chunks))
    }
    for note, count in (pair for source in described.values() for pair in source.notes if pair[1]):
        tally.notes[note] = tally.notes.get(note, 0) + count
    if empty := {s.name for s in sources} - {chunk.source.name for chunk in chunks if chunk.count}:
        tally.notes[f"file(s) without any record, such as {min(empty)}"] = len(empty)
    return StagePlan(parts, "records", tally=tally)


def sample_parts(parts: Sequence[IngestPart], many: int) -> list[IngestPart]:
    drawn = spread_rows([part.count for part in parts], many, seed=0)
    return [replace(parts[i], rows=[parts[i].rows[row] for row in rows]) for i, rows in drawn]


def _records(chunks: Sequence[Chunk]) -> Iterator[Any]:
    for chunk in (chunk for chunk in chunks if chunk.count):
        for _, record in CONTAINERS[chunk.source.container].read(chunk, range(chunk.count)):
            yield {"messages": record} if isinstance(record, list) else record
