"""A pack as a strip of its tokens, whole and as sequence-parallel ranks share it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmprep.inspect.lookup import KINDS, MEDIA, TARGET, InspectedPack
from mmprep.stream.parallel.splits import Split

_COLUMNS = 2048
"""Of a longer row, only so many evenly spaced tokens are drawn."""
_DOCUMENTS = 200
_SPLITS = ("ring", "zigzag", "contiguous")
_USUAL_RANKS = (4, 2)


@dataclass(frozen=True)
class Strip:
    name: str
    remark: str
    width: int
    runs: dict[str, list[tuple[int, int]]]
    """By kind of token, the start and length of each stretch."""
    documents: list[tuple[float, float, str]]
    """Start, length and description."""


@dataclass(frozen=True)
class Lanes:
    name: str
    ranks: list[Strip]
    problem: str = ""


def _strip(name: str, remark: str, row: InspectedPack, kinds: NDArray[Any]) -> Strip:
    width = min(len(kinds), _COLUMNS)
    scale, drawn = width / len(kinds), kinds[np.arange(width) * len(kinds) // width]
    edges = np.flatnonzero(np.diff(drawn, prepend=-2, append=-2))
    runs: dict[str, list[tuple[int, int]]] = {kind: [] for kind in KINDS}
    for start, length in zip(edges.tolist(), np.diff(edges).tolist(), strict=False):
        if drawn[start] >= 0:
            runs[KINDS[drawn[start]]].append((start, length))
    documents = [
        (round(start * scale, 1), round(room * scale, 1), f"{document.id[:80]}: {length:,} tokens")
        for document, start, room, length in zip(
            row.meta.documents, row.starts, row.padded, row.lengths, strict=True
        )
    ]
    return Strip(name, remark, width, runs, documents * (len(documents) <= _DOCUMENTS))


def strip(row: InspectedPack) -> Strip:
    remark = f"{len(row.lengths):,} docs, {len(row.meta.media):,} media"
    return _strip(row.name.partition(" in ")[0], remark, row, row.kinds)


def lanes(row: InspectedPack, align: int, ranks: int | None) -> list[Lanes]:
    """For each split. Without `ranks`, for the most that the shards' alignment usually allows."""
    return [_lanes(row, name, align, (ranks,) if ranks else _USUAL_RANKS) for name in _SPLITS]


def _lanes(row: InspectedPack, name: str, align: int, sizes: tuple[int, ...]) -> Lanes:
    for size in sizes:
        split = Split(name, size, 0)
        if align % split.document_multiple:
            problem = f"For {size} ranks, pack with --align {split.document_multiple}."
        elif len(row.kinds) % size:
            problem = f"For {size} ranks, pack with a --seq-len that {size} divides."
        else:
            index = split.token_index(row.padded)
            return Lanes(name, [_rank(row, rank, places) for rank, places in enumerate(index)])
    return Lanes(name, [], problem)


def _rank(row: InspectedPack, rank: int, places: NDArray[Any]) -> Strip:
    kinds = np.full(len(row.kinds), -1, np.int8)
    kinds[places] = row.kinds[places]
    # Labels are shifted before the split, so a rank trains on the token after each of its own.
    targets = np.count_nonzero(np.append(row.kinds[1:] == TARGET, False)[places])
    remark = f"{targets:,} targets, {np.count_nonzero(kinds == MEDIA):,} media"
    return _strip(f"rank {rank}", remark, row, kinds)
