"""One or more packs, joined into a row on the device."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Self

import numpy as np
import torch
from torch import Tensor

from mmprep.format.layouts.base import upload
from mmprep.format.meta import IGNORE
from mmprep.format.model import ModelInfo, TokenArray
from mmprep.stream.pack import Pack
from mmprep.stream.parallel.splits import Indices


def document_targets(packs: Sequence[Pack]) -> list[int]:
    """Counted on the host, so that nothing waits for the device."""
    counts = []
    for pack in packs:
        ends = pack.tokens("padded_seqlens").numpy().cumsum()
        targets = np.flatnonzero(pack.tokens("labels").numpy() != IGNORE)
        counts += np.diff(np.searchsorted(targets, ends), prepend=0).tolist()
    return counts


def stored_weights(packs: Sequence[Pack]) -> np.ndarray | None:
    """The loss weight of each target, in their order. None if all are 1."""
    if not any(d.is_weighted for pack in packs for d in pack.record.meta.documents):
        return None
    weights = []
    for pack in packs:
        lengths = pack.tokens("padded_seqlens").tolist()
        rows = zip(pack.record.meta.documents, pack.tokens("labels").split(lengths), strict=True)
        for document, labels in rows:
            values = np.full(len(labels), document.loss_weight or 1.0)
            for turn in document.turns:
                values[turn.span[0] : sum(turn.span)] *= turn.weight or 1.0
            weights.append(values[labels.numpy() != IGNORE])
    return np.concatenate(weights)


@dataclass(frozen=True)
class Row:
    model: ModelInfo
    tokens: dict[str, Tensor]
    """The model's per-token arrays, as int64."""
    lengths: list[int]
    padded_lengths: list[int]
    targets: list[int]
    weights: np.ndarray | None = None
    """The loss weight of each target, in their order, unless all are 1."""

    @classmethod
    def join(cls, packs: Sequence[Pack], model: ModelInfo, device: torch.device) -> Self:
        tokens = {
            name: torch.cat([upload(pack.tokens(name), device) for pack in packs], -1).long()
            for name in (array.name for array in model.row_arrays)
        }
        lengths, padded = (
            [length for pack in packs for length in pack.tokens(name).tolist()]
            for name in ("seqlens", "padded_seqlens")
        )
        return cls(model, tokens, lengths, padded, document_targets(packs), stored_weights(packs))

    @classmethod
    def of(
        cls,
        documents: Sequence[Mapping[str, Sequence[int]]],
        model: ModelInfo,
        device: torch.device,
        multiple: int = 1,
    ) -> Self:
        """Made-up documents without targets, each padded to a `multiple`.

        An array that one lacks is as for padding, or has its `dummy` value at the placeholders.
        """
        lengths = [len(document["input_ids"]) for document in documents]
        padded = [length + -length % multiple for length in lengths]
        fillers = [layout.token_id for layout in model.media.values()]

        def filled(array: TokenArray, given: Mapping[str, Sequence[int]], size: int) -> np.ndarray:
            values = np.empty(array.shape(size), np.int64)
            values[...] = np.arange(size) if array.padding is None else array.padding
            if array.name in given:
                values[..., : len(given[array.name])] = given[array.name]
            elif array.dummy is not None:
                values[..., np.flatnonzero(np.isin(given["input_ids"], fillers))] = array.dummy
            return values

        tokens = {}
        for array in model.row_arrays:
            each = [filled(array, *pair) for pair in zip(documents, padded, strict=True)]
            tokens[array.name] = upload(torch.from_numpy(np.concatenate(each, -1)), device)
        return cls(model, tokens, lengths, padded, [0] * len(documents))

    def with_dummies(self, placeholders: list[int], multiple: int, **arrays: Sequence[int]) -> Self:
        """With a further document of these ids, without targets, and padded to a `multiple`."""
        device = self.tokens["input_ids"].device
        more = self.of([{"input_ids": placeholders, **arrays}], self.model, device, multiple)
        tokens = {name: torch.cat([v, more.tokens[name]], -1) for name, v in self.tokens.items()}
        lengths = self.lengths + more.lengths, self.padded_lengths + more.padded_lengths
        return type(self)(self.model, tokens, *lengths, [*self.targets, 0], self.weights)

    def collapsed(self, spans: Sequence[tuple[int, int, int]]) -> Self:
        """With one token for each span. Positions count the tokens that are left."""
        kept, padded_lengths = collapse(self.padded_lengths, spans)
        index, padded = self.upload(kept), np.array(padded_lengths)
        tokens = {name: values.index_select(-1, index) for name, values in self.tokens.items()}
        firsts = (padded.cumsum() - padded).repeat(padded)
        tokens["position_ids"] = self.upload(np.arange(len(firsts)) - firsts)
        lengths = (padded - self.padded_lengths + self.lengths).tolist()
        return replace(self, tokens=tokens, lengths=lengths, padded_lengths=padded_lengths)

    def starts(self) -> Indices:
        """Where each document starts, then where the row ends."""
        return np.cumsum([0, *self.padded_lengths])

    def upload(self, values: np.ndarray, dtype: torch.dtype = torch.int64) -> Tensor:
        return upload(torch.from_numpy(values).to(dtype), self.tokens["input_ids"].device)

    def shift_labels(self) -> Tensor:
        """No document's first token is a target, so none is predicted from another document."""
        return self.tokens["labels"].roll(-1)

    def target_weights(self, per_sample: bool) -> Tensor:
        """[targets]: each one's weight, or with `per_sample` that over its document's targets."""
        weights = np.ones(sum(self.targets)) if self.weights is None else self.weights
        if per_sample:
            weights = weights / np.repeat(self.targets, self.targets)
        return self.upload(weights, torch.float32)

    def loss_weights(self, per_sample: bool) -> Tensor:
        """For `shift_labels`: the `target_weights`, and 0 elsewhere."""
        predicts = self.shift_labels() != IGNORE
        if self.weights is None and not per_sample:
            return predicts.float()
        return predicts.float().masked_scatter_(predicts, self.target_weights(per_sample))


def collapse(
    padded_lengths: Sequence[int], spans: Iterable[tuple[int, int, int]]
) -> tuple[Indices, list[int]]:
    """The places that stay when each span keeps only its first token, and the new lengths.

    A span is a document of the row, a start within it and a length. They come from the media
    entries, since the ids cannot tell two adjacent runs from one.

    >>> collapse([4, 6], [(0, 1, 2), (1, 0, 2), (1, 2, 3)])
    (array([0, 1, 3, 4, 6, 9]), [3, 3])
    """
    starts, lengths = [0, *accumulate(padded_lengths)], list(padded_lengths)
    keep = np.ones(starts[-1], bool)
    for document, start, length in spans:
        first = starts[document] + start
        keep[first + 1 : first + length] = False
        lengths[document] -= max(0, length - 1)
    return np.flatnonzero(keep), lengths
