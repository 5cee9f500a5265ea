"""The log-probabilities that a reference model gives documents."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mmprep.errors import RunError, SettingsError
from mmprep.format.model import ModelInfo
from mmprep.models.isolation import batching_with
from mmprep.stream.batches import TRAINERS, RankRow, token_losses
from mmprep.stream.features import as_arguments, stored_features
from mmprep.stream.media import encoder_batches
from mmprep.stream.pack import Pack
from mmprep.stream.parallel.loss import chunked_losses
from mmprep.stream.row import Row

_BATCH_TOKENS = 4096
"""With padding. A longer document is a batch by itself."""
_CHUNK_TARGETS = 512
"""The most whose logits are held at a time."""


class Reference:
    """Documents get padded rows, which serve any model."""

    def __init__(self, model: Any, info: ModelInfo, device: torch.device) -> None:
        self._model, self._info, self._device = model, info, device
        self._in_chunks = True

    def batches(self, lengths: Sequence[int]) -> Iterator[list[int]]:
        """The numbers of documents of about one length, the longest first."""
        waiting = sorted(range(len(lengths)), key=lambda number: -lengths[number])
        while waiting:
            size = 1 if self._info.has_conflicts else _BATCH_TOKENS // lengths[waiting[0]] or 1
            yield waiting[:size]
            del waiting[:size]

    @torch.no_grad()
    def logprobs(self, packs: Sequence[Pack]) -> list[float]:
        """For packs of one document each."""
        model, info = self._model, self._info
        row = Row.join(packs, info, self._device)
        batch = TRAINERS["padded"](RankRow(row, info, False, None, row, batching_with(info, model)))
        for encoder in encoder_batches(packs, info):
            if encoder.items:
                batch |= encoder.tensors(encoder.items, self._device, model.dtype, row.lengths)
        batch = as_arguments(batch, stored_features(info), model.get_input_embeddings())
        shift_labels = batch.pop("labels").roll(-1, -1)
        values = -self._losses(batch, shift_labels, sum(row.targets)).sum(-1)
        for pack, finite in zip(packs, values.isfinite().tolist(), strict=True):
            if not finite:
                name = pack.record.meta.documents[0].id
                raise RunError(f"sample {name!r} gets no finite log-probability; {WIDER}")
        return values.tolist()

    def _losses(self, batch: dict[str, Any], shift_labels: Tensor, targets: int) -> Tensor:
        """A model that does more to its logits than scale or cap them must give them all."""
        forward = partial(self._model, **batch)
        if self._in_chunks:
            head, chunks = self._model.get_output_embeddings(), 1 + targets // _CHUNK_TARGETS
            with suppress(SettingsError):
                return chunked_losses(forward, head, shift_labels, chunks)
            self._in_chunks = False
        return token_losses(forward().logits, shift_labels)


WIDER = "run again with --dtype float32 or bfloat16, and --overwrite"
