"""Reading the documents that a part takes over from the finished output."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any

import pyarrow as pa

from mmprep import storage
from mmprep.encode.plan import Supplies
from mmprep.errors import RunError
from mmprep.format.encoded import EncodedDocument
from mmprep.format.item_measures import ItemMeasures
from mmprep.format.measures import ITEM_COLUMNS, ROW_GROUP, items_in, measures_name
from mmprep.format.tables import open_table
from mmprep.sample import Origin, Sample

_MOST_READ = 16 << 20


@dataclass(frozen=True)
class EarlierSample:
    rows: list[dict[str, Any]]
    """Of the index, for its documents."""
    heads: list[memoryview]
    measures: Callable[[int, int], list[ItemMeasures]]
    """Reads those of a part's row."""

    def documents(self, origin: Origin) -> list[EncodedDocument] | None:
        """None if one is damaged, or is not what its index lists."""
        with suppress(RunError):
            return [
                EncodedDocument.again(head, row, origin)
                for head, row in zip(self.heads, self.rows, strict=True)
            ]
        return None

    def measured(self, sample: Sample) -> list[EncodedDocument] | None:
        """The same, with the measures of their media."""
        with suppress(RunError, FileNotFoundError):
            if (documents := self.documents(sample)) and any(sample.media()):
                first = self.rows[0]
                documents[0].measures.extend(self.measures(first["part"], first["row"]))
            return documents
        return None


def earlier_samples(supplies: Supplies, count: int) -> Iterator[EarlierSample | None]:
    """For each of a part's samples."""
    if supplies.documents is None or supplies.counts is None:
        yield from [None] * count
        return
    rows = supplies.documents.to_pylist()

    def read(run: Sequence[dict[str, Any]]) -> list[memoryview]:
        start, size = run[0]["offset"], sum(row["head_size"] for row in run)
        data = memoryview(b"")
        with suppress(RunError, FileNotFoundError):
            data = memoryview(storage.read_range(supplies.paths[run[0]["part"]], start, size))
        return [data[row["offset"] - start :][: row["head_size"]] for row in run]

    @lru_cache(64)
    def group(part: int, number: int) -> pa.Table:
        folder, _, name = supplies.paths[part].rpartition("/")
        with open_table(storage.join(folder, measures_name(name))) as file:
            return file.read_row_group(number, ITEM_COLUMNS, use_threads=False)

    def measures(part: int, row: int) -> list[ItemMeasures]:
        return items_in(group(part, row // ROW_GROUP), row % ROW_GROUP)

    runs = storage.each(read, _adjacent(rows), next(iter(supplies.paths.values())))
    heads, listed = (head for run in runs for head in run), iter(rows)
    for documents in supplies.counts.tolist():
        own = list(islice(listed, documents))
        yield EarlierSample(own, list(islice(heads, documents)), measures) if own else None


def _adjacent(rows: Sequence[dict[str, Any]]) -> Iterator[Sequence[dict[str, Any]]]:
    """In runs that one read gets."""
    first, end = 0, None
    for number, row in enumerate(rows):
        place = row["part"], row["offset"]
        if number and (place != end or row["offset"] - rows[first]["offset"] > _MOST_READ):
            yield rows[first:number]
            first = number
        end = row["part"], row["offset"] + row["head_size"]
    yield rows[first:]
