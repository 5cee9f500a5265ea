"""All that planning knows of the encoded documents: a few numbers for each."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from mmprep import storage
from mmprep.format.encoded import index_name, read_index
from mmprep.format.manifest import File
from mmprep.format.meta import Document
from mmprep.format.records import BLOCK
from mmprep.pack.binpack.best_fit import Ints
from mmprep.pack.budgets import Measure, aligned, pack_budgets
from mmprep.pack.document import Ranges, StoredDocument
from mmprep.pack.mixture import Input
from mmprep.pack.settings import PackSettings

SAMPLE, PIECE, JOINED = range(3)
"""A document opens a sample, or a further piece of a split one, or shares the last one's pack."""

MEDIA_WORK = ("media_items", "media_cost")
PLACE = np.dtype([("tar", "i4"), ("offset", "i8"), ("head_size", "u4"), ("cut", "i4")])
"""Where a document lies. `tar` counts through all inputs' parts; `cut` is 0 or a key of `cuts`."""


class Catalogue:
    """One narrow array for each column, since there may be a hundred million rows."""

    def __init__(self, inputs: Sequence[Input], settings: PackSettings) -> None:
        self.parts = [(source.folder, part) for source in inputs for part in source.manifest.parts]
        self.tars = [storage.join(folder, part.name) for folder, part in self.parts]
        self._listed = {(s.folder, file.name): file for s in inputs for file in s.manifest.indexes}
        self.part_starts = np.cumsum([0, *(part.count or 0 for _, part in self.parts)])
        self.first_parts = np.cumsum([0, *(len(source.manifest.parts) for source in inputs)])
        self.owners = np.arange(len(inputs), dtype=np.uint16).repeat(np.diff(self.first_parts))
        """For each part, its input."""
        self.model = inputs[0].manifest.model
        self.cuts: dict[int, Ranges] = {}
        self._align = settings.align

        budgeted = [
            limit.measure for limit in pack_budgets(settings) if limit.measure != "documents"
        ]
        counted = list(dict.fromkeys(["targets", *budgeted, *MEDIA_WORK * settings.fair]))
        types = dict.fromkeys(counted, "i4") | {"media_blocks": "u4", "opens": "i1"}
        self.columns = {name: np.zeros(self.part_starts[-1], kind) for name, kind in types.items()}
        self.places = np.zeros(self.part_starts[-1], PLACE)
        copied = [*counted, "offset", "head_size"]
        for tar, index in enumerate(self.indexes([*copied, "size", "group"])):
            rows = slice(*self.part_starts[tar : tar + 2])
            media_bytes = index["size"].to_numpy() - index["head_size"].to_numpy()
            values = {name: index[name].to_numpy() for name in copied}
            values |= {"media_blocks": media_bytes // BLOCK, "opens": openings(index["group"])}
            self._set(rows, values | {"tar": tar})

        firsts = self.part_starts[self.first_parts]
        self.source_starts: list[int] = np.searchsorted(self.starts(SAMPLE), firsts).tolist()
        """Each input's first sample, then the number of samples."""

    def indexes(self, columns: list[str]) -> Iterator[pa.Table]:
        def read(place: tuple[str, File]) -> pa.Table:
            folder, part = place
            listed = self._listed.get((folder, index_name(part.name)))
            return read_index(folder, part, columns, listed)

        return storage.each(read, self.parts, self.parts[0][0])

    def starts(self, level: int) -> Ints:
        """The first document of each sample or piece, then the number of documents."""
        opens = np.append(self.columns["opens"] <= level, True)
        every = np.arange(len(opens), dtype=np.int32)
        return every if opens.all() else every[opens]

    def samples_of(self, inputs: Sequence[int]) -> Ints:
        """Whether each sample belongs to one of these inputs."""
        counts = np.diff(self.source_starts)
        return np.isin(np.arange(len(counts)), inputs).repeat(counts)

    def totals(self, column: str, starts: Ints) -> Ints:
        return _sums(self.columns[column], starts)

    def needs(self, measure: Measure, starts: Ints) -> Ints:
        """What each sample or piece takes of a budget."""
        if measure == "documents":
            return np.diff(starts)
        values = self.columns[measure]
        padded = measure == "length" and self._align > 1
        return _sums(aligned(values, self._align) if padded else values, starts)

    def read(self, documents: Ints) -> list[StoredDocument]:
        places = self.places[documents].tolist()
        return [
            StoredDocument.read(self.tars[tar], offset, size) for tar, offset, size, _ in places
        ]

    def openers(self, tar: int) -> Ints:
        """The first document of each of a part's samples."""
        first, stop = self.part_starts[tar : tar + 2]
        rows: Ints = first + np.flatnonzero(self.columns["opens"][first:stop] == SAMPLE)
        return rows

    def heads(self, tar: int, documents: Ints) -> Iterator[Document]:
        """The descriptions of these documents of one part."""

        def read(place: tuple[int, int, int, int]) -> Document:
            return StoredDocument.read(self.tars[tar], place[1], place[2]).meta.documents[0]

        return storage.each(read, self.places[documents].tolist(), self.tars[tar])

    def replace(self, changes: dict[int, list[dict[str, int]]]) -> None:
        """Make one row of each of these documents for each of its sets of new values."""
        rows = sorted(changes)
        copied = [row for row in rows for _ in changes[row][1:]]
        if copied:
            self.places = np.insert(self.places, copied, self.places[copied])
            for name, column in self.columns.items():
                self.columns[name] = np.insert(column, copied, column[copied])
        added = 0
        for row in rows:
            for number, values in enumerate(changes[row]):
                self._set(row + added + number, values)
            self.columns["opens"][row + added + 1 : row + added + len(changes[row])] = PIECE
            added += len(changes[row]) - 1

    def _set(self, rows: int | slice, values: Mapping[str, Any]) -> None:
        """Measures that have no budget are not kept."""
        for name, value in values.items():
            if name in self.columns:
                self.columns[name][rows] = value
            elif name in (PLACE.names or ()):
                self.places[name][rows] = value


def openings(groups: pa.ChunkedArray) -> Ints:
    opens = np.full(len(groups), SAMPLE, np.int8)
    if groups.null_count < len(groups):
        names = groups.to_numpy()
        opens[1:][(names[1:] == names[:-1]) & names[1:].astype(bool)] = JOINED
    return opens


def _sums(values: Ints, starts: Ints) -> Ints:
    if len(values) == len(starts) - 1:
        return values
    return np.add.reduceat(values, starts[:-1], dtype=values.dtype)
