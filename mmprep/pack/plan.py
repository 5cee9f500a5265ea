"""From the chosen samples to shuffled packs, dealt into shards."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from mmprep.format.dense import HEADER, SUFFIX
from mmprep.format.model import ModelInfo
from mmprep.format.records import BLOCK
from mmprep.format.shards import shard_name
from mmprep.pack.binpack.arrange import arrange, arrange_repeats, fewest_rows
from mmprep.pack.binpack.best_fit import Ints, ascending
from mmprep.pack.binpack.deal import Traits
from mmprep.pack.binpack.fair import arrange_fairly
from mmprep.pack.budgets import pack_budgets
from mmprep.pack.catalogue import MEDIA_WORK, PIECE, SAMPLE, Catalogue
from mmprep.pack.document import Ranges
from mmprep.pack.settings import PackSettings

_MEMBER = BLOCK + BLOCK // 2 + 128
"""The bytes of a tar member beside its values: header, mean padding and `.npy` header."""
_MEASURED = 50_000
"""Packs are in random order, so the first few stand for all."""


@dataclass(frozen=True)
class ShardPlan:
    name: str
    first_pack: int
    documents: Ints
    """Rows of `places`, pack after pack."""
    bounds: Ints
    """Where each pack starts in `documents`, then where the last ends."""
    places: Ints
    cuts: Mapping[int, Ranges]
    """These two are the catalogue's, which all shards share."""
    repeats: Ints | None
    """For each of `documents`, whether another copy counts for it. None if no copies exist."""

    @property
    def count(self) -> int:
        return len(self.bounds) - 1

    def __reduce__(self) -> tuple[type["ShardPlan"], tuple[object, ...]]:
        """A worker is sent only this shard's rows."""
        places = self.places.take(self.documents)
        cuts = {cut: self.cuts[cut] for cut in places["cut"].tolist() if cut}
        documents = np.arange(len(places)), self.bounds
        return ShardPlan, (self.name, self.first_pack, *documents, places, cuts, self.repeats)


@dataclass(frozen=True)
class PackPlan:
    """The documents of the catalogue that each pack holds, in the order of writing."""

    documents: Ints
    bounds: Ints
    fewest: int
    """No plan has fewer packs."""

    def __len__(self) -> int:
        return len(self.bounds) - 1


def plan_packs(catalogue: Catalogue, uses: Ints, settings: PackSettings) -> PackPlan:
    """Given how often each sample is used."""
    starts = catalogue.starts(PIECE)
    if len(starts) - 1 > len(uses):
        uses = uses[(catalogue.columns["opens"][starts[:-1]] == SAMPLE).cumsum() - 1]
    pieces = np.arange(len(uses), dtype=np.int32).repeat(uses)
    if not len(pieces):
        return PackPlan(pieces, np.zeros(1, np.int32), 0)
    random = np.random.default_rng(settings.seed)
    # Shuffled first, so that samples of one length do not stay beside their neighbours in the file.
    random.shuffle(pieces)
    if settings.layout == "rows":
        bounds, fewest = np.arange(len(pieces) + 1), len(pieces)
    else:
        needs, capacities = _needs(catalogue, starts, pieces, settings)
        fewest = fewest_rows(needs, capacities)
        traits = _traits(catalogue, starts, pieces) if settings.fair else None
        arranged = partial(_arranged, needs, capacities, traits, random)
        if uses.max() > 1:
            row_of = arrange_repeats(arranged, needs[0], pieces, random)
        else:
            row_of = arranged(slice(None))
        del needs, traits, arranged
        # Rows may have been opened from the longest sample down; the stream must not show that.
        row_of = random.permutation(row_of.max() + 1).astype(np.int32)[row_of]
        pieces = pieces[ascending(row_of)]
        bounds = np.append(0, np.bincount(row_of)).cumsum(dtype=np.int32)
        del row_of
    if starts[-1] == len(starts) - 1:
        return PackPlan(pieces, bounds, fewest)
    counts = np.diff(starts)[pieces]
    firsts = np.zeros(len(pieces) + 1, np.int32)
    counts.cumsum(out=firsts[1:])
    documents = (starts[pieces] - firsts[:-1]).repeat(counts)
    documents += np.arange(len(documents), dtype=np.int32)
    return PackPlan(documents, firsts[bounds], fewest)


def _traits(catalogue: Catalogue, starts: Ints, pieces: Ints) -> Traits:
    firsts = (
        catalogue.places["tar"]
        if starts[-1] == len(starts) - 1
        else catalogue.places["tar"][starts[:-1]]
    )
    media = (catalogue.totals(column, starts) for column in MEDIA_WORK)
    return Traits(catalogue.owners[firsts], (np.diff(starts), *media), pieces)


def _arranged(
    needs: Sequence[Ints],
    capacities: Sequence[int],
    traits: Traits | None,
    random: np.random.Generator,
    items: Ints | slice,
) -> Ints:
    some = [need[items] for need in needs]
    if traits is None:
        return arrange(some, capacities)
    return arrange_fairly(some, capacities, traits.of(items), random)


def plan_apart(catalogue: Catalogue, uses: Ints, settings: PackSettings) -> PackPlan:
    """With packs of its own for each input, so that evaluating one computes none of the others."""
    inputs = range(len(catalogue.source_starts) - 1) if uses.any() else [0]
    each = [plan_packs(catalogue, uses & catalogue.samples_of([n]), settings) for n in inputs]
    sizes = np.concatenate([np.diff(packs.bounds) for packs in each])
    documents = np.concatenate([packs.documents for packs in each])
    return PackPlan(
        documents, np.append(0, sizes).cumsum(dtype=np.int32), sum(p.fewest for p in each)
    )


def _repeats(documents: Ints) -> Ints | None:
    """All but the first copy of each. Taking any other could part a pair."""
    if np.bincount(documents).max() == 1:
        return None
    places = np.arange(len(documents), dtype=np.int32)
    first = np.full(documents.max() + 1, len(documents), np.int32)
    np.minimum.at(first, documents, places)
    result: Ints = first[documents] != places
    return result


def _needs(
    catalogue: Catalogue, starts: Ints, pieces: Ints, settings: PackSettings
) -> tuple[list[Ints], list[int]]:
    """What each piece takes of each budget, and the budgets."""
    needs = [catalogue.needs(limit.measure, starts)[pieces] for limit in pack_budgets(settings)]
    capacities = [limit.most for limit in pack_budgets(settings)]
    # In units of the alignment, the solver's histogram is finer.
    needs[0] //= settings.align
    needs[0].clip(min=1, out=needs[0])
    capacities[0] //= settings.align
    return needs, capacities


def plan_shards(
    catalogue: Catalogue,
    packs: PackPlan,
    settings: PackSettings,
    prefix: str = "",
    first_pack: int = 0,
) -> list[ShardPlan]:
    """Pack counts differ by one at most, and sizes are near `shard_mb` since packs are shuffled."""
    if not len(packs):
        return []
    size = len(packs) * _mean_bytes(catalogue, packs, settings.seq_len)
    count = min(len(packs), math.ceil(size / (settings.shard_mb * 1e6)))
    shards, repeats = [], _repeats(packs.documents)
    for number, (a, b) in enumerate(pairwise(len(packs) * i // count for i in range(count + 1))):
        bounds = packs.bounds[a : b + 1]
        contents = packs.documents[bounds[0] : bounds[-1]], bounds - bounds[0]
        name, shared = prefix + shard_name(number), (catalogue.places, catalogue.cuts)
        again = None if repeats is None else repeats[bounds[0] : bounds[-1]]
        shards.append(ShardPlan(name, first_pack + a, *contents, *shared, again))
    return shards


def _mean_bytes(catalogue: Catalogue, packs: PackPlan, seq_len: int) -> float:
    """Of a pack: its media, each document's part of `meta.json`, and the padded row."""
    count = min(len(packs), _MEASURED)
    documents = packs.documents[: packs.bounds[count]]
    places, lengths = catalogue.places[documents], catalogue.columns["length"][documents]
    is_dense = np.array([tar.endswith(SUFFIX) for tar in catalogue.tars])[places["tar"]]
    metas = beside_tokens(places["head_size"], lengths, is_dense, catalogue.model)
    blocks = int(catalogue.columns["media_blocks"][documents].sum())
    return (BLOCK * blocks + metas) / count + row_bytes(seq_len, catalogue.model)


def beside_tokens(sizes: Ints, lengths: Ints, is_dense: Ints | bool, model: ModelInfo) -> int:
    """Of the bytes of encoded documents, about those that a pack takes over as they are."""
    arrays, dense = model.document_arrays, np.broadcast_to(is_dense, len(sizes))
    values = sum(math.prod(array.shape(int(lengths.sum(dtype=np.int64)))) for array in arrays)
    values -= int(lengths[dense].sum(dtype=np.int64))  # They store no labels.
    headers = HEADER.size * int(dense.sum()) + _MEMBER * (1 + len(arrays)) * int((~dense).sum())
    return max(int(sizes.sum(dtype=np.int64)) - 4 * values - headers, 0)


def row_bytes(seq_len: int, model: ModelInfo) -> int:
    """About a pack's size without those: its arrays, two of lengths, and `meta.json`'s header."""
    arrays = model.row_arrays
    return 4 * sum(math.prod(array.shape(seq_len)) for array in arrays) + _MEMBER * (
        len(arrays) + 3
    )
