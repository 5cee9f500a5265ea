"""One or more packs, joined into a row on the device."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

import numpy as np
import torch
from torch import Tensor

from mmprep.format.layouts import ModelInfo
from mmprep.format.meta import IGNORE
from mmprep.stream.pack import Pack, upload
from mmprep.stream.parallel.splits import Indices


def document_targets(packs: Sequence[Pack]) -> list[int]:
    """Counted on the host, so that nothing waits for the device."""
    counts = []
    for pack in packs:
        ends = pack.tokens("padded_seqlens").numpy().cumsum()
        targets = np.flatnonzero(pack.tokens("labels").numpy() != IGNORE)
        counts += np.diff(np.searchsorted(targets, ends), prepend=0).tolist()
    return counts


@dataclass(frozen=True)
class Row:
    tokens: dict[str, Tensor]
    """The shard's arrays that have one entry per token, as int64."""
    lengths: list[int]
    padded_lengths: list[int]
    targets: list[int]

    @classmethod
    def join(cls, packs: Sequence[Pack], model: ModelInfo, device: torch.device) -> Self:
        names = ["input_ids", "labels", "position_ids"] + ["mrope_position_ids"] * model.mrope
        tokens = {
            name: torch.cat([upload(pack.tokens(name), device) for pack in packs], -1).long()
            for name in names
        }
        lengths, padded = (
            [length for pack in packs for length in pack.tokens(name).tolist()]
            for name in ("seqlens", "padded_seqlens")
        )
        return cls(tokens, lengths, padded, document_targets(packs))

    def with_document(self, ids: list[int], length: int) -> Self:
        """A further document without targets. `ids` include its padding."""
        values = self.upload(np.array(ids))
        positions = torch.arange(len(ids), device=values.device)
        more = {
            "input_ids": values,
            "labels": torch.full_like(values, IGNORE),
            "position_ids": positions,
            "mrope_position_ids": positions.expand(3, -1),
        }
        tokens = {name: torch.cat([old, more[name]], -1) for name, old in self.tokens.items()}
        return type(self)(
            tokens, [*self.lengths, length], [*self.padded_lengths, len(ids)], [*self.targets, 0]
        )

    def collapsed(self, spans: Sequence[tuple[int, int, int]]) -> Self:
        """With one token for each span. Positions count the tokens that are left."""
        short = collapse(self.padded_lengths, spans)
        index, padded = self.upload(short.index.numpy()), np.array(short.padded_lengths)
        tokens = {
            name: self.tokens[name].index_select(0, index) for name in ("input_ids", "labels")
        }
        firsts = (padded.cumsum() - padded).repeat(padded)
        tokens["position_ids"] = self.upload(np.arange(len(firsts)) - firsts)
        lengths = (padded - self.padded_lengths + self.lengths).tolist()
        return type(self)(tokens, lengths, short.padded_lengths, self.targets)

    def starts(self) -> Indices:
        """Where each document starts, then where the row ends."""
        return np.cumsum([0, *self.padded_lengths])

    def upload(self, values: np.ndarray, dtype: torch.dtype = torch.int64) -> Tensor:
        return upload(torch.from_numpy(values).to(dtype), self.tokens["input_ids"].device)

    def shift_labels(self) -> Tensor:
        """No document's first token is a target, so none is predicted from another document."""
        return self.tokens["labels"].roll(-1)

    def loss_weights(self, per_sample: bool) -> Tensor:
        """For `shift_labels`: 1 on each target, or else 1 in all for each document's targets."""
        weights = (self.shift_labels() != IGNORE).float()
        if per_sample:
            shares = (1 / np.maximum(self.targets, 1)).repeat(self.padded_lengths)
            weights *= self.upload(shares, torch.float32)
        return weights


@dataclass(frozen=True)
class Collapsed:
    index: Tensor
    """The places of the row that stay, on the host. Take them from ids, labels and positions."""
    padded_lengths: list[int]


def collapse(padded_lengths: Sequence[int], spans: Iterable[tuple[int, int, int]]) -> Collapsed:
    """Keep the first token of each span: a document of the row, a start within it and a length.

    The spans come from the media entries, since the ids cannot tell two adjacent runs from one.

    >>> short = collapse([4, 6], [(0, 1, 2), (1, 0, 2), (1, 2, 3)])
    >>> short.index.tolist(), short.padded_lengths
    ([0, 1, 3, 4, 6, 9], [3, 3])
    """
    starts, lengths = [0, *accumulate(padded_lengths)], list(padded_lengths)
    keep = torch.ones(starts[-1], dtype=torch.bool, device="cpu")
    for document, start, length in spans:
        first = starts[document] + start
        keep[first + 1 : first + length] = False
        lengths[document] -= max(0, length - 1)
    return Collapsed(keep.nonzero().flatten(), lengths)
