"""A user's own sequence-parallel attention, in the manner of the kernels that need GPUs.

Like the kernels, they know only the offsets and their own convention for where tokens lie. They
do not look at `token_index` or positions, so wrong offsets or a wrong split give a wrong result.
"""

from itertools import pairwise

import torch
import torch.distributed as dist
from torch.distributed.nn.functional import all_gather
from torch.nn.functional import scaled_dot_product_attention


def ring_slots(offsets, ring, zigzag):
    """The document, and the place in it, of each token of each ring rank in turn."""
    slots = []
    for rank in range(ring):
        for document, (start, stop) in enumerate(pairwise(offsets)):
            chunks = torch.arange((stop - start) * ring).chunk(2 * ring if zigzag else ring)
            own = torch.cat([chunks[rank], chunks[-1 - rank]]) if zigzag else chunks[rank]
            slots += [(document, place) for place in own.tolist()]
    return torch.tensor(slots)


def visible(split, size, rank, ulysses, batch):
    """[this rank's tokens, the tokens of all ranks in turn]: which keys each query attends to."""
    queries, keys = batch["cu_seq_lens_q"].tolist(), batch["cu_seq_lens_k"].tolist()
    for side, offsets in (("q", queries), ("k", keys)):
        assert batch[f"max_length_{side}"] == max(b - a for a, b in pairwise(offsets))
    if split == "llama3":
        mask = torch.zeros(queries[-1], queries[-1] * size, dtype=torch.bool)
        window = mask[:, batch["local_k_slice"]]
        assert window.shape[1] == keys[-1]
        for (a, b), (c, d) in zip(pairwise(queries), pairwise(keys), strict=True):
            window[a:b, c:d] = torch.ones(b - a, d - c).tril(d - c - (b - a)).bool()
        return mask
    assert queries == keys
    ring = 1 if split == "contiguous" else size // ulysses
    slots = ring_slots(queries, ring, split == "zigzag" and ring > 1)
    own = slots.chunk(size)[rank]
    return (own[:, :1] == slots[:, 0]) & (own[:, 1:] >= slots[:, 1])


def kernel(split, ulysses):
    def attend(module, query, key, value, mask, *, scaling, **batch):
        assert mask is None
        key, value = torch.cat(all_gather(torch.stack([key, value])), dim=-2)
        mask = visible(split, dist.get_world_size(), dist.get_rank(), ulysses, batch)
        output = scaled_dot_product_attention(
            query, key, value, mask, scale=scaling, enable_gqa=True
        )
        return output.transpose(1, 2), None

    return attend
