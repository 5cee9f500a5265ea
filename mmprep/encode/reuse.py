"""Which samples an update takes over, and which task decodes an item that several parts show."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mmprep import storage
from mmprep.encode.plan import EncodePart, EncodeWork, SharedMedia, Supplies
from mmprep.encode.store import MediaStore, places_in, ranges
from mmprep.encode.survey import Survey, distinct_share
from mmprep.errors import RunError
from mmprep.format.encoded import index_name, read_index
from mmprep.format.manifest import EncodeManifest, File, is_whole, read_listed
from mmprep.format.measures import measures_name
from mmprep.format.media_store import KEY, is_store_file
from mmprep.jobs.folder import OutputFolder
from mmprep.jobs.reuse import Reuse

_TAKEN_OVER = ["offset", "head_size", "length", "targets", "checksum", "notes", "stored_keys"]
_MOST_REPEATED = 0.1
"""Of its items, those that a task of a job array decodes too, in place of waiting for another."""


class EncodeReuse(Reuse[EncodeWork]):
    def __init__(
        self,
        parts: Sequence[EncodePart],
        survey: Callable[[], Survey],
        has_media: bool,
        encoder: str,
        output: str,
        cold: bool,
    ) -> None:
        """`encoder` is the digest that the manifest will have. `cold` takes over nothing."""
        self._parts, self._output, self._cold = parts, output, cold
        self._part_starts = np.cumsum([0, *(part.count for part in parts)])
        self._table_starts = {
            part.path: int(start) - part.rows[0]
            for part, start in zip(parts, self._part_starts, strict=False)
        }
        old = None if cold else OutputFolder(output).manifest()
        self._old = old if isinstance(old, EncodeManifest) and old.encoder == encoder else None
        self._survey = survey() if has_media or self._old else None
        self._has_media = has_media
        self._stores: dict[frozenset[str], MediaStore] = {}

    def _store(self, made: Sequence[File] = ()) -> MediaStore:
        if (names := frozenset(file.name for file in made)) not in self._stores:
            self._stores = {names: MediaStore.read(self._output, made, self._cold)}
        return self._stores[names]

    @cached_property
    def _documents(self) -> pa.Table | None:
        """Of the finished output, from those of its parts and indexes that are still whole."""
        if not (old := self._old):
            return None
        listed = {file.name: file for file in old.indexes}

        def read(number: int) -> pa.Table | None:
            part, columns = old.parts[number], ["fingerprint", *_TAKEN_OVER]
            try:
                index = read_index(self._output, part, columns, listed.get(index_name(part.name)))
                if measures := listed.get(measures_name(part.name)):
                    read_listed(self._output, measures)  # Workers read only some of its rows.
            except (RunError, FileNotFoundError):
                return None
            if index.num_columns < len(columns) or not is_whole(self._output, part):
                return None
            index = index.append_column("row", pa.array(np.arange(len(index), dtype=np.int32)))
            return index.append_column("part", pa.array(np.full(len(index), number, np.int32)))

        tables = storage.each(read, range(len(old.parts)), self._output)
        whole = [table for table in tables if table is not None]
        return pa.concat_tables(whole).combine_chunks() if whole else None

    @cached_property
    def _earlier(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """For each sample, its first row of `_documents` and their number: 0 if it is to do."""
        if (documents := self._documents) is None or self._survey is None:
            return (np.zeros(self._part_starts[-1], np.int8),) * 2
        firsts = np.flatnonzero(documents["fingerprint"].is_valid().to_numpy())
        counts = np.diff(firsts, append=len(documents))
        keys, owners = _listed_keys(documents["stored_keys"])
        counts[firsts.searchsorted(owners[~self._store().holds(keys)])] = 0
        found = places_in(_keys(documents["fingerprint"].drop_null()), self._survey.fingerprints)
        return firsts[found], np.where(found < 0, 0, counts[found])

    @cached_property
    def _uses(self) -> Any:
        """Those of the samples that are to be done."""
        uses = (self._survey or Survey.joined([])).uses
        return uses[self._earlier[1][uses["sample"]] == 0]

    def to_do(self, most: int) -> tuple[int, list[EncodePart]]:
        """How many samples cannot be taken over, and `most` of them from all over, in parts."""
        samples = np.flatnonzero(self._earlier[1] == 0)
        return len(samples), self._as_parts(samples[:: -(-len(samples) // most) or 1])

    def distinct_share(self) -> float:
        return distinct_share(self._uses)

    @cached_property
    def _sharing(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """For each of `_uses`, the piece of the shared work that decodes its source or else -1,
        and whether that piece looks at this very use."""
        uses = self._uses
        parts = self._part_starts.searchsorted(uses["sample"], "right") - 1
        first = places_in(uses["source"], uses["source"])
        shared = np.zeros(len(uses), bool)
        shared[first[parts != parts[first]]] = True
        # A piece has about as much work as a part, whatever the kinds of media.
        work = np.cumsum(np.where(shared, 1 / np.bincount(parts)[parts], 0))
        pieces = np.full(len(uses), -1)
        pieces[shared] = np.unique(work[shared].astype(int), return_inverse=True)[1]
        settings = uses["source"] ^ uses["setting"]
        return pieces[first], places_in(settings, settings) == np.arange(len(uses))

    def shared(self) -> list[SharedMedia]:
        pieces, chosen = self._sharing
        places = np.flatnonzero(chosen & (pieces >= 0))
        places = places[pieces[places].argsort(kind="stable")]
        bounds = np.flatnonzero(np.diff(pieces[places], prepend=-1))
        return [
            SharedMedia(self._as_parts(np.unique(uses["sample"])), np.unique(uses["source"]))
            for uses in np.split(self._uses[places], bounds)[1:]
        ]

    def _as_parts(self, samples: NDArray[Any]) -> list[EncodePart]:
        """One for each table."""
        owners = [self._parts[n] for n in self._part_starts.searchsorted(samples, "right") - 1]
        tables = groupby(zip(owners, samples.tolist(), strict=True), lambda pair: pair[0].path)
        rows = []
        for path, pairs in tables:
            parts, numbers = zip(*pairs, strict=True)
            rows.append(replace(parts[0], rows=[n - self._table_starts[path] for n in numbers]))
        return rows

    def _samples_of(self, part: EncodePart) -> NDArray[Any]:
        return np.add(part.rows, self._table_starts[part.path])

    @cached_property
    def _using_samples(self) -> NDArray[Any]:
        return np.ascontiguousarray(self._uses["sample"])

    def _uses_of(self, part: EncodePart) -> NDArray[Any]:
        """Places in `_uses`."""
        samples, using = self._samples_of(part), self._using_samples
        firsts = using.searchsorted(samples)
        return ranges(firsts, using.searchsorted(samples, "right") - firsts)

    def should_wait(self, part: EncodeWork, unfinished: Collection[int]) -> bool:
        assert isinstance(part, EncodePart)
        pieces = self._sharing[0][self._uses_of(part)]
        return bool(np.isin(pieces, list(unfinished)).sum() > _MOST_REPEATED * len(pieces))

    def supplied(self, parts: Sequence[EncodeWork], made: Sequence[File]) -> list[EncodeWork]:
        return [replace(part, supplies=self._supplies(part, self._store(made))) for part in parts]

    def _supplies(self, part: EncodeWork, store: MediaStore) -> Supplies:
        if isinstance(part, SharedMedia):
            return Supplies(store.stock(part.sources))
        samples, stock = (
            self._samples_of(part),
            store.stock(self._uses["source"][self._uses_of(part)]),
        )
        fingerprints = self._survey.fingerprints[samples] if self._survey else None
        firsts, counts = (column[samples] for column in self._earlier)
        if not (self._old and self._documents and counts.any()):
            return Supplies(stock, fingerprints)
        columns = ["part", "row", *_TAKEN_OVER]
        documents = self._documents.select(columns).take(ranges(firsts, counts))
        numbers = np.unique(documents["part"].to_numpy()).tolist()
        paths = {n: storage.join(self._output, self._old.parts[n].name) for n in numbers}
        return Supplies(stock, fingerprints, counts, documents, paths)

    def settled(
        self, folder: OutputFolder, parts: Sequence[File], indexes: Sequence[File]
    ) -> list[File]:
        own = [file for file in indexes if not is_store_file(file.name)]
        store = MediaStore.read(self._output, indexes)
        if not (store.segments or len(own) < len(indexes) or self._has_media):
            return own

        def keys_of(part: File) -> NDArray[np.bytes_]:
            index = read_index(folder.root, part, ["stored_keys"])
            return _listed_keys(index[0])[0] if index.num_columns else np.zeros(0, KEY)

        needed = list(storage.each(keys_of, parts, folder.root))
        keys = np.concatenate(needed)
        if not (held := store.holds(keys)).all():
            ends = list(accumulate(map(len, needed)))
            for number in np.unique(np.searchsorted(ends, np.flatnonzero(~held), "right")):
                storage.remove(folder.path(parts[number].name))
            raise RunError(
                f"media has gone from {self._output} while it was encoded; "
                "run the same command again, and it makes up for that"
            )
        return own + store.settled(keys, 4 * len(self._parts) + 16, folder.publish)


def _keys(column: pa.ChunkedArray | pa.Array) -> NDArray[np.bytes_]:
    values = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if not len(values):
        return np.zeros(0, KEY)
    return np.frombuffer(values.buffers()[1], KEY)[values.offset :][: len(values)]


def _listed_keys(column: pa.ChunkedArray) -> tuple[NDArray[np.bytes_], NDArray[Any]]:
    """All the keys of a column of lists, and the row of each."""
    lists = column.combine_chunks()
    return _keys(lists.flatten()), np.arange(len(lists)).repeat(np.diff(lists.offsets))
