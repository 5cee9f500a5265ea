"""The log-probabilities that a reference model gives documents."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch

from mmprep.errors import RunError
from mmprep.format.manifest import PackCounts, PackManifest
from mmprep.format.model import ModelInfo
from mmprep.stream.collator import Collator
from mmprep.stream.dataset import PackedDataset
from mmprep.stream.documents import document_logprobs
from mmprep.stream.pack import Pack

_BATCH_TOKENS = 4096
"""With padding. Their logits are what takes memory."""


@dataclass(frozen=True)
class _Unpacked:
    """Stands in for a dataset whose packs each hold one document."""

    folder: str
    manifest: PackManifest
    media: bool = True
    subset: str = "train"


class Reference:
    """Documents get padded rows, which serve any model."""

    def __init__(self, model: Any, info: ModelInfo, folder: str, device: torch.device) -> None:
        nothing: dict[str, Any] = {name: {} for name in ("settings", "inputs", "reasons", "notes")}
        nothing |= {name: [] for name in ("parts", "indexes", "sources")}
        nothing |= dict.fromkeys(("packs", "tokens", "targets", "fill"), 0)
        manifest = PackManifest(
            **nothing, version="", counts=PackCounts(0, 0, 0), seq_len=1, align=1, model=info
        )
        self._model, self._info = model, info
        self._collator = Collator(
            cast(PackedDataset, _Unpacked(folder, manifest)),
            trainer="padded",
            device=device,
            dtype=model.dtype,
            model=model,
            per_document=True,
        )

    def batches(self, lengths: Sequence[int]) -> Iterator[list[int]]:
        """The numbers of documents of about one length, the longest first."""
        waiting = sorted(range(len(lengths)), key=lambda number: -lengths[number])
        while waiting:
            size = 1 if self._info.has_conflicts else _BATCH_TOKENS // lengths[waiting[0]] or 1
            yield waiting[:size]
            del waiting[:size]

    @torch.no_grad()
    def logprobs(self, packs: Sequence[Pack]) -> list[float]:
        batch = self._collator(packs)
        ours = ("documents", "shift_labels", "loss_weights", "num_items_in_batch")
        logits = self._model(**{name: v for name, v in batch.items() if name not in ours}).logits
        values = document_logprobs(logits, batch)
        for name, finite in zip(batch["documents"].ids, values.isfinite().tolist(), strict=True):
            if not finite:
                raise RunError(f"sample {name!r} gets no finite log-probability; {WIDER}")
        return values.tolist()


WIDER = "run again with --dtype float32 or bfloat16, and --overwrite"
