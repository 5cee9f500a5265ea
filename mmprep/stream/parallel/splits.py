"""Sequence parallelism: which tokens of a row each rank holds, and the offsets of its kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from mmprep.errors import SettingsError
from mmprep.settings import suggest

Indices = NDArray[np.int64]

_CHUNKS = {"ring": 1, "zigzag": 2, "contiguous": 0, "llama3": 0}
"""The chunks of each document that a ring rank holds. With none, the row is cut as a whole."""


@dataclass(frozen=True)
class Split:
    """Ranks are numbered with Ulysses innermost: `rank = ring rank * ulysses + Ulysses rank`."""

    name: str
    size: int
    rank: int
    ulysses: int = 1

    def __post_init__(self) -> None:
        if self.name not in _CHUNKS:
            raise SettingsError(f"unknown split {self.name!r}; {suggest(self.name, _CHUNKS)}")
        if not 0 <= self.rank < self.size:
            raise SettingsError(f"sp_rank={self.rank} must be from 0 to below sp_size={self.size}")
        if self.ulysses < 1 or self.size % self.ulysses:
            raise SettingsError(f"ulysses_size={self.ulysses} must divide sp_size={self.size}")
        if self.ulysses > 1 and not _CHUNKS[self.name]:
            raise SettingsError(
                'ulysses_size combines Ulysses with split="ring" or "zigzag"; '
                'for Ulysses alone, give split="contiguous" without it'
            )

    @property
    def ring(self) -> int:
        return self.size // self.ulysses if _CHUNKS[self.name] else 1

    @property
    def document_multiple(self) -> int:
        return self.ring * _CHUNKS[self.name] if self.ring > 1 else 1

    def token_index(self, lengths: Sequence[int]) -> Indices:
        """[ranks, tokens of a rank]: places in the unsplit row, ascending for each rank."""
        places = np.arange(sum(lengths))
        if self.ring > 1:
            chunks = self.document_multiple
            owners = np.arange(chunks)
            owners = np.where(owners < self.ring, owners, chunks - 1 - owners)
            owners = np.tile(owners, len(lengths)).repeat(np.repeat(lengths, chunks) // chunks)
            places = np.argsort(owners.astype(np.int16), kind="stable")
        return places.reshape(self.size, -1)

    def offsets(self, lengths: Sequence[int]) -> tuple[Indices, Indices, dict[str, Any]]:
        """Those of queries and of keys, and any further argument of the kernel."""
        whole = np.cumsum([0, *lengths])
        if self.name != "llama3":
            return whole // self.ring, whole // self.ring, {}
        # Keys reach back to the start of the first document that this rank has a part of.
        start, stop = (int(whole[-1]) // self.size * rank for rank in (self.rank, self.rank + 1))
        first, inner = int(whole[whole <= start][-1]), whole[(start < whole) & (whole < stop)]
        queries, keys = (np.array([edge, *inner, stop]) - edge for edge in (start, first))
        return queries, keys, {"local_k_slice": slice(first, stop)}


@dataclass(frozen=True)
class SplitRow:
    """What the attention must know of a row. It is on the host, so nothing waits to read it."""

    split: Split
    lengths: tuple[int, ...]
    """Of the unsplit row's documents, with their padding."""
    checksum: Tensor
    """Of the unsplit row, by which the ranks find out that they were given different packs."""
