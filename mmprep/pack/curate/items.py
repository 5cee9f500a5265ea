"""The measured media and texts of all inputs and benchmarks, under one numbering.

Documents count through the inputs as in the catalogue, and then on through the benchmarks. A sample
is known here by its first document, even if `pack` makes several samples of its answers.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mmprep.format.item_measures import SIGNATURE_SIZES
from mmprep.format.measures import SampleText, is_measured, parse_text, read_measures
from mmprep.pack.binpack.best_fit import Ints
from mmprep.pack.curate.distance import Signatures
from mmprep.pack.curate.neighbours import NeighbourSearch, components, firsts_of
from mmprep.pack.mixture import Input

_KINDS = list(SIGNATURE_SIZES)
_ITEM = np.dtype(
    [
        *(("document", "i4"), ("place", "i4"), ("digest", "u8"), ("duration", "f4")),
        *(("kind", "i1"), ("telling", "?")),
    ]
)
"""`place` counts the items of its part. `kind` is -1 without a signature. An item is `telling`
unless it is blank or a mask, which unrelated samples share."""


def flattened(table: pa.Table, column: str) -> pa.Array:
    return table[column].combine_chunks().flatten()


def _within(documents: Ints, first: int, count: int) -> slice:
    # With keys of another type, numpy would convert all the documents for each part.
    return slice(*documents.searchsorted(np.array([first, first + count], documents.dtype)))


class MeasuredItems:
    """It reads nothing until it is asked. An input of an earlier release has no items."""

    def __init__(self, inputs: Sequence[Input], benchmarks: Sequence[Input]) -> None:
        self.sources, self._inputs = [*inputs, *benchmarks], len(inputs)
        counts = [[part.count or 0 for part in source.manifest.parts] for source in self.sources]
        self.part_starts = np.cumsum([0, *(count for own in counts for count in own)])
        self.first_parts = np.cumsum([0, *map(len, counts)])
        self.source_starts = self.part_starts[self.first_parts]

    def tables(self, columns: list[str], documents: Ints | None) -> Iterator[tuple[int, pa.Table]]:
        """Of the parts that hold any of these ascending documents, each with its first's number."""
        wanted = np.ones(len(self.part_starts) - 1, bool)
        if documents is not None:
            wanted = np.diff(documents.searchsorted(self.part_starts)) > 0
        for number, source in enumerate(self.sources):
            first, stop = self.first_parts[number : number + 2]
            is_used = source.weight or number >= self._inputs
            if is_used and is_measured(source.manifest):
                chosen = np.flatnonzero(wanted[first:stop])
                parts = [source.manifest.parts[part] for part in chosen]
                tables = read_measures(source.folder, source.manifest, columns, parts)
                yield from zip(self.part_starts[first + chosen].tolist(), tables, strict=True)

    @cached_property
    def owners(self) -> Ints:
        """For each document, the first of its sample."""
        firsts = np.arange(self.part_starts[-1], dtype=np.int32)
        for first, table in self.tables(["opens"], None):
            firsts[first : first + len(table)] *= table["opens"].to_numpy()
        return np.maximum.accumulate(firsts)

    def texts(self, documents: Ints) -> Iterator[SampleText]:
        """Of the samples that these ascending documents open."""
        for first, table in self.tables(["text"], documents):
            rows = documents[_within(documents, first, len(table))] - first
            yield from map(parse_text, table["text"].take(rows).to_pylist())

    @cached_property
    def items(self) -> NDArray[Any]:
        """In the order of their documents."""
        import pyarrow.compute as pc

        pieces = [np.zeros(0, _ITEM)]
        columns = ["kind", "digest", "duration", "blank", "mask", "signature"]
        for first, table in self.tables(columns, None):
            flat = {name: flattened(table, name) for name in columns}
            piece = np.zeros(len(flat["kind"]), _ITEM)
            counts = np.diff(table["kind"].combine_chunks().offsets)
            piece["document"] = np.arange(first, first + len(table)).repeat(counts)
            piece["place"] = np.arange(len(piece))
            for name in ("digest", "duration"):
                piece[name] = flat[name].to_numpy(zero_copy_only=False)
            kinds = pc.index_in(flat["kind"], pa.array(_KINDS))
            piece["kind"] = pc.if_else(flat["signature"].is_valid(), kinds, -1).fill_null(-1)
            piece["telling"] = pc.invert(pc.or_(flat["blank"], flat["mask"]))
            pieces.append(piece)
        return np.concatenate(pieces)

    def of(self, documents: Ints) -> Ints:
        """Whether each item belongs to one of these documents."""
        chosen = np.zeros(self.part_starts[-1], bool)
        chosen[documents] = True
        result: Ints = chosen[self.items["document"]]
        return result

    def searches(self, chosen: Ints) -> Iterator[NeighbourSearch]:
        """One for each kind among these ascending items."""
        for number, kind in enumerate(_KINDS):
            if len(own := chosen[self.items["kind"][chosen] == number]):
                yield NeighbourSearch(kind, self.items["duration"], own, self._signatures)

    def _signatures(self, items: Ints) -> Iterator[Signatures]:
        documents = self.items["document"][items]
        for first, table in self.tables(["signature"], documents):
            own = items[_within(documents, first, len(table))]
            rows = flattened(table, "signature").take(self.items["place"][own]).to_pylist()
            yield np.frombuffer(b"".join(rows), np.uint8).reshape(len(own), -1)

    def groups(self, chosen: Ints, limit: float) -> Ints:
        """A number for each of these items, equal for those that a chain of copies links."""
        firsts = firsts_of(self.items["digest"][chosen])
        distinct = chosen[firsts == np.arange(len(chosen))]
        pairs = [search.among(limit)[:2] for search in self.searches(distinct)] if limit else []
        if not pairs:
            return firsts
        left, right = map(np.concatenate, zip(*pairs, strict=True))
        result: Ints = components(len(self.items), left, right)[chosen[firsts]]
        return result

    def links(self, limit: float) -> list[tuple[Ints, Ints]]:
        """The inputs' documents that show copies, each with a key of what it shows."""
        own = self.items["document"] < self.source_starts[self._inputs]
        chosen = np.flatnonzero(own & self.items["telling"]).astype(np.int32)
        groups = self.groups(chosen, limit)
        shared = np.bincount(groups)[groups] > 1
        documents, keys = self.items["document"][chosen[shared]], groups[shared].astype(np.uint64)
        return [(documents, keys)] if len(documents) else []

    @contextmanager
    def comparing(self, chosen: Ints) -> Iterator[Callable[[Ints, Ints], NDArray[np.float32]]]:
        """Gives a function of two lists of samples, with equally many of the `chosen` items: the
        largest distance between the items that stand in the same place."""
        documents, digests = self.items["document"][chosen], self.items["digest"]
        firsts = firsts_of(digests[chosen])
        with ExitStack() as stack:
            searches = self.searches(chosen[firsts == np.arange(len(chosen))])
            spools = [stack.enter_context(search.spool(search.items)) for search in searches]

            def compare(left: Ints, right: Ints) -> NDArray[np.float32]:
                starts = documents.searchsorted(left)
                counts = documents.searchsorted(left, "right") - starts
                pairs = np.arange(len(left)).repeat(counts)
                places = np.arange(len(pairs)) - pairs.searchsorted(pairs)
                a = chosen[firsts[starts[pairs] + places]]
                b = chosen[firsts[documents.searchsorted(right)[pairs] + places]]
                apart = np.zeros(len(left), np.float32)
                for spool in spools:
                    own = (self.items["kind"][a] == _KINDS.index(spool.kind)) & (a != b)
                    np.maximum.at(apart, pairs[own], spool.distances(a[own], b[own]))
                return apart

            yield compare
