"""Media under a split: one rank encodes a whole item, and others may hold its tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from mmprep.errors import SettingsError
from mmprep.format.layouts.base import upload
from mmprep.stream.parallel.splits import Indices


def balance(costs: Sequence[int], ranks: int) -> list[int]:
    """Each item's rank. From the dearest down, an item goes to the rank that has least to do.

    >>> balance([1, 5, 2, 2], 2)
    [1, 0, 1, 1]
    """
    loads, owners = [0] * ranks, [0] * len(costs)
    for item in sorted(range(len(costs)), key=lambda item: -costs[item]):
        owners[item] = loads.index(min(loads))
        loads[owners[item]] += costs[item]
    return owners


def require_rank(rank: int, size: int, group: dist.ProcessGroup | None) -> None:
    found = (dist.get_rank(group), dist.get_world_size(group)) if dist.is_initialized() else (0, 1)
    if found != (rank, size):
        raise SettingsError(
            f"this is rank {found[0]} of {found[1]} in the group, but the collator has "
            f"sp_rank={rank}, sp_size={size}; pass the sequence-parallel group"
        )


@dataclass(frozen=True)
class Route:
    """How the features of one encoder call reach the ranks that hold their tokens."""

    keys: tuple[str, ...]
    """The batch's keys that are this call's arguments."""
    rank: int
    rows: int
    """The rows of features that this rank's items give."""
    places: Tensor
    """This rank's tokens that take features, ascending."""
    send: Tensor
    send_counts: list[int]
    receive_counts: list[int]
    receive_order: Tensor
    stays: bool
    """Whether no rank has anything to send to another."""

    @classmethod
    def plan(
        cls,
        keys: Sequence[str],
        tokens: Indices,
        senders: Indices,
        dummy_rows: int,
        token_index: Indices,
        rank: int,
        device: torch.device,
    ) -> Self:
        """Given each row of features' place in the unsplit row, and the rank that computes it."""
        ranks, each = token_index.shape
        slots = np.empty(token_index.size, np.int64)
        slots[token_index.ravel()] = np.arange(token_index.size)
        receivers, places = np.divmod(slots[tokens], each)
        sent_to, received_from = receivers[senders == rank], senders[receivers == rank]
        arrival = np.argsort(received_from, kind="stable")

        def tensor(values: Indices) -> Tensor:
            return upload(torch.from_numpy(values), device)

        return cls(
            tuple(keys),
            rank,
            rows=len(sent_to) + dummy_rows,
            places=tensor(places[receivers == rank]),
            send=tensor(np.argsort(sent_to, kind="stable")),
            send_counts=np.bincount(sent_to, minlength=ranks).tolist(),
            receive_counts=np.bincount(received_from, minlength=ranks).tolist(),
            receive_order=tensor(np.argsort(arrival)),
            stays=bool((senders == receivers).all()),
        )

    def exchange(self, features: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
        """From this rank's items' features [rows, width] to those of its tokens, at `places`.

        Every rank of the group must call it, and use the result even if it is empty, so that all
        meet again in the backward pass. A dummy item's rows go nowhere and get no gradient.
        """
        if len(features) != self.rows:
            raise SettingsError(
                f"the encoder gave {len(features)} rows for {self.rows} placeholder tokens; "
                "flatten its output to [tokens, width], and use the model that the data is for"
            )
        rows = features.index_select(0, self.send)
        if len(self.send_counts) > 1:
            require_rank(self.rank, len(self.send_counts), group)
        if not self.stays:
            rows = AllToAll.apply(rows, self.send_counts, self.receive_counts, group)
        return rows.index_select(0, self.receive_order)

    def merge(
        self, embeddings: Tensor, features: Tensor, group: dist.ProcessGroup | None = None
    ) -> Tensor:
        """`embeddings` [1, tokens, width], with the exchanged features in their places."""
        rows = self.exchange(features, group).to(embeddings.dtype)
        return embeddings.index_copy(1, self.places, rows[None])


class AllToAll(torch.autograd.Function):
    """Differentiable. It sends and receives so many entries of the first axis, for each rank."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.way_back = received, sent, group
        result = rows.new_empty((sum(received), *rows.shape[1:]))
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group=group)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return AllToAll.apply(gradient, *ctx.way_back), None, None, None
