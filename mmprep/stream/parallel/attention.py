"""Causal attention within the documents of a row that is split over ranks.

Ulysses comes first: its ranks trade heads for each other's tokens. What is still on other ranks
then comes round the ring. Each split is a case of that, with a ring or a Ulysses group of one.
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from mmprep.errors import SettingsError
from mmprep.stream.parallel import kernels
from mmprep.stream.parallel.exchange import AllToAll
from mmprep.stream.parallel.ring import Ring, ring_attention
from mmprep.stream.parallel.splits import SplitRow

KERNELS = ("auto", "torch", "ring-flash-attn")


@dataclass
class SplitAttention:
    """For one row, and the layers that attend alike."""

    row: SplitRow
    group: dist.ProcessGroup | None
    kernel: str = "auto"
    window: int | None = None
    """A token sees only so many, itself included."""
    chunk: int | None = None
    """A document is cut into pieces of so many tokens, which do not see each other."""

    def __post_init__(self) -> None:
        split, longest = self.row.split, max(self.row.lengths)
        self._ulysses = split.size if split.name == "contiguous" else split.ulysses
        self._ring_rank, self._ulysses_rank = divmod(split.rank, self._ulysses)
        self._ring_size = split.size // self._ulysses
        self._limited = any(size and size < longest for size in (self.window, self.chunk))
        self._rings: dict[torch.device, Ring] = {}

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """All are [heads, this rank's tokens, width]. `sinks` has a logit for each head."""
        heads, device = len(query), query.device.type
        if torch.is_autocast_enabled(device):  # Norms and RoPE may have left float32.
            query, key, value = (
                t.to(torch.get_autocast_dtype(device)) for t in (query, key, value)
            )
        if self._ulysses == 1:
            return self._over_ring(query, key, value, scale, softcap, sinks)
        # Key heads are repeated until the ranks can share them, and then filled up with zeros.
        sharing = heads // len(key)
        copies = self._ulysses // math.gcd(len(key), self._ulysses)
        copies = sharing if sharing % copies else copies
        key, value = (tensor.repeat_interleave(copies, 0) for tensor in (key, value))
        if sinks is not None:
            sinks = pad(sinks, (0, -heads % self._ulysses)).chunk(self._ulysses)[self._ulysses_rank]
        query, key, value = map(self._gather_tokens, (query, key, value))
        return self._gather_heads(self._over_ring(query, key, value, scale, softcap, sinks))[:heads]

    def _trade(self, parts: Tensor) -> Tensor:
        """One entry with each rank of the Ulysses group, which so needs no process group."""
        ranks = range(self.row.split.size)
        counts = [int(rank // self._ulysses == self._ring_rank) for rank in ranks]
        traded: Tensor = AllToAll.apply(parts, counts, counts, self.group)
        return traded

    def _gather_tokens(self, tensor: Tensor) -> Tensor:
        tensor = pad(tensor, (0, 0, 0, 0, 0, -len(tensor) % self._ulysses))
        return self._trade(tensor.unflatten(0, (self._ulysses, -1))).transpose(0, 1).flatten(1, 2)

    def _gather_heads(self, tensor: Tensor) -> Tensor:
        return self._trade(tensor.unflatten(1, (self._ulysses, -1)).transpose(0, 1)).flatten(0, 1)

    def _over_ring(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        plain = not (self._limited or softcap) and sinks is None and key.shape == value.shape
        if plain and self._ring_size == 1:
            return _each_document(query, key, value, list(self.row.lengths), scale)
        if self.kernel != "torch" and self._ring_size > 1:
            if not (obstacle := kernels.obstacle(query, plain)):
                ring = self.group if self._ulysses == 1 else _subgroup(self.group, *self._members)
                return kernels.flash_ring(query, key, value, self.row, scale, ring)
            if self.kernel != "auto":
                raise SettingsError(
                    f"the kernels of ring-flash-attn cannot be used: {obstacle}; "
                    'mend that, or give kernel="torch"'
                )
        output, total = ring_attention(query, key, value, self._ring(query.device), scale, softcap)
        if sinks is None:
            return output
        return output * (total - sinks[:, None, None]).sigmoid().to(output.dtype)

    @cached_property
    def _members(self) -> list[int]:
        group = self.group or dist.group.WORLD
        assert group
        return dist.get_process_group_ranks(group)[self._ulysses_rank :: self._ulysses]

    def _ring(self, device: torch.device) -> Ring:
        if device not in self._rings:
            places = self.row.split.token_index(self.row.lengths).reshape(self._ring_size, -1)
            ours, starts = places[self._ring_rank], np.cumsum([0, *self.row.lengths])
            behind = ours - starts[np.searchsorted(starts, ours, "right") - 1]
            behind = behind % self.chunk if self.chunk else behind
            behind = np.minimum(behind, self.window - 1) if self.window else behind
            self._rings[device] = Ring(
                places, ours - behind, self._ring_rank, self._members, self.group, device
            )
        return self._rings[device]


def _each_document(
    query: Tensor, key: Tensor, value: Tensor, lengths: list[int], scale: float
) -> Tensor:
    """Without a mask, and with a key head for each query head, torch takes a fused kernel."""
    key, value = (tensor.repeat_interleave(len(query) // len(key), 0) for tensor in (key, value))
    documents = zip(*(t[None].split(lengths, 2) for t in (query, key, value)), strict=True)
    each = [
        scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale) for q, k, v in documents
    ]
    return torch.cat(each, 2)[0]


@cache
def _subgroup(parent: dist.ProcessGroup | None, *ranks: int) -> dist.ProcessGroup:
    group = dist.new_group(
        list(ranks), backend=dist.get_backend(parent), use_local_synchronization=True
    )
    assert isinstance(group, dist.ProcessGroup)
    return group
