"""Ring attention in plain torch: keys travel from rank to rank, and meet the queries in blocks.

It goes by each token's place in the unsplit row, so it serves every split. A rank never holds more
than two ranks' keys, and the scores of one block, which the backward pass computes again.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from mmprep.format.layouts.base import upload
from mmprep.stream.parallel.splits import Indices

BLOCK = 512


@dataclass
class Ring:
    places: Indices
    """[ranks of the ring, tokens of each], ascending for each."""
    earliest: Indices
    """For each token of this rank, the first place that it attends to."""
    rank: int
    members: list[int]
    """Their global ranks."""
    group: dist.ProcessGroup | None
    device: torch.device

    def __post_init__(self) -> None:
        self._places = upload(torch.from_numpy(self.places), self.device)
        self._earliest = upload(torch.from_numpy(self.earliest), self.device)

    def blocks(self, source: int) -> Iterator[tuple[slice, slice, Tensor | None]]:
        """Our queries, keys of `source` that some of them see, and the pairs to hide, if any."""
        ours, theirs = self.places[self.rank], self.places[source]
        for start in range(0, len(ours), BLOCK):
            queries = slice(start, min(start + BLOCK, len(ours)))
            last = queries.stop - 1
            first, stop = np.searchsorted(theirs, [self.earliest[start], ours[last] + 1]).tolist()
            for key in range(first, stop, BLOCK):
                keys, hidden = slice(key, min(key + BLOCK, stop)), None
                if theirs[key] < self.earliest[last] or theirs[keys.stop - 1] > ours[start]:
                    places = self._places[source, keys]
                    hidden = places > self._places[self.rank, queries, None]
                    hidden |= places < self._earliest[queries, None]
                yield queries, keys, hidden

    def pass_on(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Starts sending it to the next rank. The result waits for that of the previous one."""
        if len(self.members) == 1:
            return lambda: tensor
        received = torch.empty_like(tensor)
        after, before = (self.members[(self.rank + n) % len(self.members)] for n in (1, -1))
        send = dist.P2POp(dist.isend, tensor, after, self.group)
        requests = dist.batch_isend_irecv(
            [send, dist.P2POp(dist.irecv, received, before, self.group)]
        )

        def wait() -> Tensor:
            for request in requests:
                request.wait()
            return received

        return wait

    def round(self, tensor: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Each rank's tensor, ours first. The next is on its way while one is used."""
        size = len(self.members)
        for step in range(size - 1):
            arriving = self.pass_on(tensor)
            yield (self.rank - step) % size, tensor
            tensor = arriving()
        yield (self.rank + 1) % size, tensor


def ring_attention(
    query: Tensor, key: Tensor, value: Tensor, ring: Ring, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """All are [heads, tokens, width]. Also gives the logsumexp of each query's scores."""
    grouped, pairs = query.unflatten(0, (len(key), -1)), torch.cat([key, value], -1).contiguous()
    output, total = _RingAttention.apply(grouped, pairs[:, None], ring, scale, softcap)
    return output.flatten(0, 1), total.flatten(0, 1)


def _scores(query: Tensor, key: Tensor, scale: float, softcap: float | None) -> Tensor:
    scores = (query @ key.mT).mul_(scale)
    return scores.div_(softcap).tanh_().mul_(softcap) if softcap else scores


class _RingAttention(torch.autograd.Function):
    """`query` is [key heads, query heads of each, tokens, width]; `pairs` has keys, then values.

    Sums are in float32 at least, whatever the inputs and autocast.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, pairs: Tensor, ring: Ring, scale: float, softcap: float | None
    ) -> tuple[Tensor, Tensor]:
        exact, width = torch.promote_types(query.dtype, torch.float32), query.shape[-1]
        output = query.new_zeros((*query.shape[:-1], pairs.shape[-1] - width), dtype=exact)
        # Finite, so that a block in which a query sees nothing gives no NaN.
        total = output.new_full((*query.shape[:-1], 1), torch.finfo(exact).min)
        with torch.autocast(query.device.type, enabled=False):
            for source, held in ring.round(pairs):
                for rows, columns, hidden in ring.blocks(source):
                    key, value = held[:, :, columns].to(exact).tensor_split([width], -1)
                    scores = _scores(query[:, :, rows].to(exact), key, scale, softcap)
                    if hidden is not None:
                        scores.masked_fill_(hidden, -torch.inf)
                    before = total[:, :, rows]
                    after = torch.logaddexp(before, scores.logsumexp(-1, keepdim=True))
                    output[:, :, rows].mul_((before - after).exp_())
                    output[:, :, rows].add_(scores.sub_(after).exp_() @ value)
                    before.copy_(after)
        output = output.to(query.dtype)
        ctx.save_for_backward(query, pairs, output, total)
        ctx.settings = ring, scale, softcap
        return output, total

    @staticmethod
    def backward(ctx: Any, d_output: Tensor, d_total: Tensor) -> tuple[Tensor | None, ...]:
        (query, pairs, output, total), (ring, scale, softcap) = ctx.saved_tensors, ctx.settings
        exact, width, arriving = total.dtype, query.shape[-1], None
        d_query = torch.zeros_like(query, dtype=exact)
        shift = (d_output.to(exact) * output).sum(-1, keepdim=True) - d_total
        with torch.autocast(query.device.type, enabled=False):
            for source, held in ring.round(pairs):
                d_pairs = torch.zeros_like(held, dtype=exact)
                for rows, columns, hidden in ring.blocks(source):
                    key, value = held[:, :, columns].to(exact).tensor_split([width], -1)
                    asking, d_rows = query[:, :, rows].to(exact), d_output[:, :, rows].to(exact)
                    scores = _scores(asking, key, scale, softcap)
                    weights = (scores - total[:, :, rows]).exp_()
                    if hidden is not None:
                        weights.masked_fill_(hidden, 0)
                    d_scores = (d_rows @ value.mT).sub_(shift[:, :, rows]).mul_(weights).mul_(scale)
                    if softcap:
                        d_scores *= 1 - (scores / softcap) ** 2
                    d_query[:, :, rows] += d_scores @ key
                    both = torch.cat([d_scores.mT @ asking, weights.mT @ d_rows], -1)
                    d_pairs[:, :, columns] += both.sum(1, keepdim=True)
                # The gradient follows its keys round the ring, and the last step brings it home.
                arriving = ring.pass_on(d_pairs.add_(arriving()) if arriving else d_pairs)
        assert arriving
        return d_query.to(query.dtype), arriving().to(pairs.dtype), None, None, None
