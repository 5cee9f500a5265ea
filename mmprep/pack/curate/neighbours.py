"""Finding the near copies among many items of one kind, without comparing all with all.

A k-d tree of short sketches proposes pairs, and their whole signatures decide. Signatures are
read in passes, and only those of proposed pairs are kept, in a temporary file.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from io import RawIOBase
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from mmprep.format.item_measures import SIGNATURE_SIZES
from mmprep.pack.binpack.best_fit import Ints
from mmprep.pack.curate.distance import SKETCH, Signatures, distances, sketches

_NEIGHBOURS = 6
_SLACK = 2
"""The tree skips branches that lie beyond a third of the radius. A copy is seldom so far off along
the few axes that part it from its original."""
_CROWD = 4096
"""Look-alikes that sketches cannot tell apart are all compared, in blocks of so many."""
_QUERIES, _PAIRS = 1 << 17, 1 << 12


class NearPairs(NamedTuple):
    left: Ints
    right: Ints
    distances: NDArray[np.float32]


def components(count: int, left: Ints, right: Ints) -> Ints:
    """A number for each of so many things, equal for those that a chain of pairs links."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    edges = coo_array((np.ones(len(left), bool), (left, right)), (count, count))
    labels: Ints = connected_components(edges, directed=False)[1]
    return labels


def firsts_of(keys: Ints) -> Ints:
    """For each key, the place of the first that equals it.

    >>> firsts_of(np.array([7, 3, 7, 3, 5])).tolist()
    [0, 1, 0, 1, 4]
    """
    order = np.argsort(keys, kind="stable").astype(np.int32)
    ordered, opens = keys[order], np.ones(len(keys), bool)
    opens[1:] = ordered[1:] != ordered[:-1]
    firsts = np.empty(len(keys), np.int32)
    firsts[order] = order[opens][opens.cumsum(dtype=np.int32) - 1]
    return firsts


@dataclass(frozen=True)
class SignatureSpool:
    """The signatures of some items, in any order that they are asked for."""

    kind: str
    durations: NDArray[Any]
    items: Ints
    file: RawIOBase

    def __getitem__(self, items: Ints) -> Signatures:
        rows = np.empty((len(items), SIGNATURE_SIZES[self.kind]), np.uint8)
        places = self.items.searchsorted(items.astype(self.items.dtype))
        for row, place in zip(rows, places.tolist(), strict=True):
            self.file.seek(place * len(row))
            self.file.readinto(row.data)
        return rows

    def distances(self, left: Ints, right: Ints) -> NDArray[np.float32]:
        found = np.empty(len(left), np.float32)
        for start in range(0, len(left), _PAIRS):
            a, b = left[start : start + _PAIRS], right[start : start + _PAIRS]
            durations = self.durations[a], self.durations[b]
            found[start : start + _PAIRS] = distances(self.kind, self[a], self[b], durations)
        return found


@dataclass(frozen=True)
class NeighbourSearch:
    kind: str
    durations: NDArray[Any]
    """Of all the items. Only those of `items` are of this kind, and may be asked for."""
    items: Ints
    read: Callable[[Ints], Iterable[Signatures]]
    """Gives the signatures of ascending items, in batches."""

    @cached_property
    def _sketched(self) -> tuple[NDArray[np.float32], Ints]:
        """Each item's sketch, and a hash of its signature and duration."""
        points = np.empty((len(self.items), SKETCH), np.float32)
        hashes, done = np.empty(len(self.items), np.uint64), 0
        for batch in self.read(self.items):
            points[done : done + len(batch)] = sketches(self.kind, batch)
            hashes[done : done + len(batch)] = list(map(xxhash.xxh3_64_intdigest, batch))
            done += len(batch)
        return points, hashes + self.durations[self.items].astype(np.float32).view(np.uint32)

    @contextmanager
    def spool(self, *wanted: Ints) -> Iterator[SignatureSpool]:
        chosen = np.zeros(len(self.durations), bool)
        for items in wanted:
            chosen[items] = True
        items = np.flatnonzero(chosen).astype(np.int32)
        with tempfile.TemporaryFile() as file:
            for batch in self.read(items):
                file.write(batch.data)
            file.flush()
            yield SignatureSpool(self.kind, self.durations, items, file.raw)

    def among(self, limit: float) -> NearPairs:
        """Enough of the pairs within `limit` to link the copies of each item."""
        firsts = firsts_of(self._sketched[1])
        is_first = firsts == np.arange(len(firsts))
        distinct = np.flatnonzero(is_first).astype(np.int32)
        found, equal = self._pairs(distinct, distinct, limit), self.items[~is_first]
        same = equal, self.items[firsts[~is_first]], np.zeros(len(equal), np.float32)
        return NearPairs(*map(np.concatenate, zip(found, same, strict=True)))

    def between(self, queries: Ints, targets: Ints, limit: float) -> NearPairs:
        """Each of `queries` that has one of `targets` within `limit`, and the nearest of those."""
        asked, offered = self.items.searchsorted(queries), self.items.searchsorted(targets)
        firsts = asked[firsts_of(self._sketched[1][asked])]
        offered = np.unique(offered[firsts_of(self._sketched[1][offered])])
        found = self._pairs(asked[firsts == asked], offered, limit)
        order = np.lexsort((found.right, found.distances, found.left))
        matched, nearest = np.unique(found.left[order], return_index=True)
        hit = np.isin(self.items[firsts], matched)
        chosen = order[nearest[matched.searchsorted(self.items[firsts[hit]])]]
        return NearPairs(queries[hit], found.right[chosen], found.distances[chosen])

    def _pairs(self, queries: Ints, targets: Ints, limit: float) -> NearPairs:
        """Given places in `items`."""
        if not (len(queries) and len(targets)):
            return NearPairs(self.items[:0], self.items[:0], np.zeros(0, np.float32))
        left, right, crowds = self._proposed(queries, targets, limit)
        with self.spool(left, right, *(items for crowd in crowds for items in crowd)) as spool:
            pairs = [(left, right), *(pair for crowd in crowds for pair in _closest(spool, *crowd))]
            left, right = map(np.concatenate, zip(*pairs, strict=True))
            apart = spool.distances(left, right)
        near = apart <= limit
        return NearPairs(left[near], right[near], apart[near])

    def _proposed(
        self, queries: Ints, targets: Ints, radius: float
    ) -> tuple[Ints, Ints, list[tuple[Ints, Ints]]]:
        """Pairs of items; and for those with too many neighbours, blocks to compare in full."""
        from scipy.spatial import KDTree

        points, is_one_set = self._sketched[0], queries is targets
        data = np.empty((len(targets), SKETCH))
        for start in range(0, len(targets), _QUERIES):
            data[start : start + _QUERIES] = points[targets[start : start + _QUERIES]]
        tree = KDTree(data, leafsize=32, balanced_tree=False)
        ordered = targets[tree.indices]
        queries = ordered if is_one_set else queries  # Neighbours in turn stay in the cache.
        lefts, rights, crowded = [], [], []
        for start in range(0, len(queries), _QUERIES):
            asked = queries[start : start + _QUERIES]
            _, found = tree.query(points[asked], _NEIGHBOURS, _SLACK, distance_upper_bound=radius)
            rows, columns = np.nonzero(found < len(targets))
            left, right = asked[rows], targets[found[rows, columns]]
            lefts.append(left[left != right].astype(np.int32))
            rights.append(right[left != right].astype(np.int32))
            crowded.append(asked[found[:, -1] < len(targets)])
        del tree, data
        left, right, busy = map(np.concatenate, (lefts, rights, crowded))
        crowds = list(_crowds(len(points), left, right, busy, ordered))
        is_busy = np.zeros(len(points), bool)
        is_busy[busy] = True
        # A crowd's own comparison replaces these. Otherwise one set gives each pair both ways.
        kept = ~is_busy[left] & ((left < right) | is_busy[right] | (not is_one_set))
        blocks = [(self.items[asked], self.items[offered]) for asked, offered in crowds]
        return self.items[left[kept]], self.items[right[kept]], blocks


def _crowds(
    count: int, left: Ints, right: Ints, busy: Ints, ordered: Ints
) -> Iterator[tuple[Ints, Ints]]:
    """The `busy` queries, with the targets that are linked to them. `ordered` is as in the tree."""
    if not len(busy):
        return
    labels = components(count, left, right)
    members = ordered[np.isin(labels[ordered], labels[busy])]
    members = members[np.argsort(labels[members], kind="stable")]
    starts = np.flatnonzero((np.arange(len(members)) - firsts_of(labels[members])) % _CROWD == 0)
    block, nearest = np.zeros((2, count), np.int32)
    block[members] = np.arange(len(starts)).repeat(np.diff(starts, append=len(members)))
    asked, first = np.unique(left, return_index=True)
    nearest[asked] = right[first]
    busy = busy[np.argsort(block[nearest[busy]], kind="stable")]
    edges = block[nearest[busy]].searchsorted(np.arange(1, len(starts)))
    for queries, targets in zip(np.split(busy, edges), np.split(members, starts[1:]), strict=True):
        if len(queries):
            yield queries, targets


def _centred(signatures: Signatures) -> NDArray[np.float64]:
    """An offset that all cells share does not count in `distances`."""
    return np.asarray(signatures - signatures.mean(axis=1, keepdims=True).round())


def _closest(spool: SignatureSpool, queries: Ints, targets: Ints) -> Iterator[tuple[Ints, Ints]]:
    """Each query with its closest targets, by squared differences. float64 sums those exactly."""
    offered = _centred(spool[targets])
    norms, most = np.einsum("ij,ij->i", offered, offered) / 2, min(_NEIGHBOURS, len(targets))
    for start in range(0, len(queries), _CROWD // 4):
        asked = queries[start : start + _CROWD // 4]
        scores = norms - _centred(spool[asked]) @ offered.T
        left = asked.repeat(most)
        right = targets[scores.argpartition(most - 1, axis=1)[:, :most]].ravel()
        yield left[left != right], right[left != right]
