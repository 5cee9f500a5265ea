"""A row's media by encoder call: all of it, or one rank's share."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from mmprep.errors import SettingsError
from mmprep.format.layouts import DeviceMedia, Layout
from mmprep.format.meta import DECODED, MediaItem
from mmprep.format.model import ModelInfo
from mmprep.stream.pack import Pack
from mmprep.stream.parallel.exchange import Route, balance
from mmprep.stream.parallel.splits import Indices
from mmprep.stream.transform import SeededTransform


@dataclass(frozen=True)
class EncoderBatch:
    """The items that go into one argument of the model. Some models take video as images."""

    kind: str
    """The first of the kinds that share it."""
    layouts: Mapping[str, Layout]
    items: list[tuple[Pack, MediaItem]]
    """Their spans count the documents of the whole row."""
    transform: SeededTransform | None = None
    interacting: bool = False
    """Whether an item's features change with the others of its call."""

    @property
    def layout(self) -> Layout:
        return self.layouts[self.kind]

    def tensors(
        self,
        items: Sequence[tuple[Pack, MediaItem]],
        device: torch.device,
        dtype: torch.dtype,
        padded: Sequence[int] = (),
    ) -> dict[str, Tensor]:
        """Only these items are copied to the device. With none, the dummy stands in.

        `padded` has the length of each document, if each gets a row. Dummies lie in the last.
        """
        moved = [pack.media(meta, device) for pack, meta in items]
        if self.transform:
            pairs = zip(items, moved, strict=True)
            moved = [self.transform(pack, item) for (pack, _), item in pairs]
        moved = moved or self.layout.dummy(self.kind, device)
        rows: list[list[DeviceMedia]] = [[] for _ in padded]
        for item in moved if padded else ():
            rows[item.meta.block[0] if items else -1].append(item)
        apart = self.layout.expand_rows(rows, max(padded), dtype) if padded else None
        return apart or expand_all(self.layouts, moved, dtype)

    def dummy_tokens(self) -> dict[str, list[int]]:
        """The dummy's `input_ids`, and any other per-token arrays that its layout has."""
        ids = [self.layout.token_id] * sum(self.dummy_runs())
        return self.layout.dummy_tokens() or {"input_ids": ids}

    def dummy_runs(self) -> list[int]:
        """The placeholders of each dummy item."""
        return [item.meta.block[2] for item in self.layout.dummy(self.kind, torch.device("meta"))]

    def _owners(self, ranks: int) -> list[int]:
        together = self.layout.groups_by_document or self.interacting
        units = [meta.block[0] if together else i for i, (_, meta) in enumerate(self.items)]
        costs = [0] * (max(units, default=-1) + 1)
        for unit, (_, meta) in zip(units, self.items, strict=True):
            costs[unit] += meta.cost
        owners = balance(costs, ranks)
        return [owners[unit] for unit in units]

    def share(
        self,
        starts: Indices,
        token_index: Indices,
        rank: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> tuple[dict[str, Tensor], Route]:
        """Given where each document starts. Calls are balanced singly: ranks meet after each."""
        owners = self._owners(len(token_index))
        mine = [item for item, owner in zip(self.items, owners, strict=True) if owner == rank]
        tensors = self.tensors(mine, device, dtype)
        runs = [
            (starts[document] + start, length, owner)
            for (_, meta), owner in zip(self.items, owners, strict=True)
            for document, start, length in meta.spans
        ]
        firsts, lengths, senders = np.array(runs, np.int64).reshape(-1, 3).T
        tokens = (firsts - lengths.cumsum() + lengths).repeat(lengths) + np.arange(lengths.sum())
        dummy_rows = 0 if mine else sum(self.dummy_runs())
        return tensors, Route.plan(
            list(tensors), tokens, senders.repeat(lengths), dummy_rows, token_index, rank, device
        )


def encoder_batches(
    packs: Sequence[Pack], model: ModelInfo, transform: SeededTransform | None = None
) -> list[EncoderBatch]:
    """One for each that the model has, in the same order on all ranks, with items or without."""
    encoders: dict[str, EncoderBatch] = {}
    for kind, layout in model.media.items():
        encoder = EncoderBatch(kind, model.media, [], transform, kind in model.alone)
        encoders.setdefault(layout.values_key, encoder)
    documents = 0
    for pack in packs:
        for item in pack.record.meta.media:
            if pack.has_media and item.encoding != DECODED:
                raise SettingsError(f"media is stored as {item.encoding!r}; upgrade mmprep")
            spans = [(documents + document, *span) for document, *span in item.spans]
            block = documents + item.block[0], *item.block[1:]
            meta = replace(item, spans=spans, block=block)
            encoders[model.media[item.kind].values_key].items.append((pack, meta))
        documents += len(pack.record.meta.documents)
    # Of kinds that exclude each other, one stands for all. They have one encoder.
    kept = [encoder for encoder in encoders.values() if encoder.items]
    for encoder in (encoder for encoder in encoders.values() if not encoder.items):
        if not any(model.exclude_each_other(encoder.kind, other.kind) for other in kept):
            kept.append(encoder)
    return [encoder for encoder in encoders.values() if any(encoder is other for other in kept)]


def expand_all(
    layouts: Mapping[str, Layout], items: Sequence[DeviceMedia], dtype: torch.dtype
) -> dict[str, Tensor]:
    """The `forward` arguments for items of any kinds. Images and frames may share one tensor."""
    by_key, result = defaultdict(list), {}
    for item in items:
        by_key[layouts[item.meta.kind].values_key].append(item)
    for sharing in by_key.values():
        runs = groupby(sharing, lambda item: item.meta.kind)
        pieces = [layouts[kind].expand(list(run), dtype) for kind, run in runs]
        joined = layouts[sharing[0].meta.kind].joined
        for key, first in pieces[0].items():
            result[key] = joined(key, [piece[key] for piece in pieces]) if pieces[1:] else first
    return result
