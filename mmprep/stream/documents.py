"""The documents of a batch: their roles in post-training, and their log-probabilities."""

import warnings
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from mmprep.errors import SettingsError
from mmprep.format.meta import IGNORE
from mmprep.stream.batches import RankRow, token_losses
from mmprep.stream.pack import Pack

_PER_DOCUMENT = (
    "give Collator per_document=True and build the loss on mmprep.document_logprobs, as "
    "docs/guides/post-training.md shows"
)
_UNFIT = {
    "rejected": "preference pairs, and plain training would learn their rejected answers; use "
    f"mmprep.trainers.trl.PackedDPOTrainer, or {_PER_DOCUMENT}",
    "undesirable": "answers that are marked as undesirable (KTO), which plain training would "
    f"learn; {_PER_DOCUMENT}, or ingest only the desirable ones with --where",
    "prompt": "prompts without answers, so there is nothing to train on; read them with "
    "mmprep.prompt_batches",
}


def require_plain(roles: Container[str | None], folder: str, plain_loss: bool) -> None:
    """Refuses documents whose targets are not simply to be learnt.

    A loop may tell a pair's documents apart by their order, so those only get a warning, unless
    the loss is known to be plain.
    """
    for role, problem in _UNFIT.items():
        if role in roles and role == "rejected" and not plain_loss:
            warnings.warn(f"{folder} holds {problem}", stacklevel=2)
        elif role in roles:
            raise SettingsError(f"{folder} holds {problem}")


class BatchDocuments(NamedTuple):
    """A batch's `documents`. They are numbered through the unsplit row, alike on all its ranks."""

    ids: list[str]
    targets: list[int]
    """How many each has. A repeat in evaluation, or a pack that only fills a step, has none."""
    chosen: Tensor
    rejected: Tensor
    """The numbers of those with this role and with targets. `rejected[i]` goes with `chosen[i]`."""
    desirable: Tensor
    undesirable: Tensor
    of_target: Tensor
    """Shaped like `shift_labels`: whose target each position predicts, or `len(ids)` for none."""
    ranks: int = 1
    """Over which the row is split."""
    reference_logprobs: Tensor | None = None
    """Those that `mmprep precompute` stored, if each document that has targets has one."""

    @classmethod
    def of(
        cls, packs: Sequence[Pack], rank_row: RankRow, batch: Mapping[str, Any], as_stored: bool
    ) -> "BatchDocuments":
        """Unless their media is `as_stored`, no stored log-probability holds."""
        row = rank_row.row
        documents = [document for pack in packs for document in pack.record.meta.documents]
        targets = row.targets[: len(documents)]  # Dummy media may follow as one more.
        roles = [d.role if count else None for d, count in zip(documents, targets, strict=True)]
        chosen, rejected, desirable, undesirable = (
            row.upload(np.flatnonzero([role == wanted for role in roles]))
            for wanted in ("chosen", "rejected", "desirable", "undesirable")
        )
        owners = row.upload(np.arange(len(documents)).repeat(targets))
        stored = [
            d.reference_logprob if count else 0 for d, count in zip(documents, targets, strict=True)
        ]
        known = as_stored and None not in stored
        return cls(
            [document.id for document in documents],
            targets,
            chosen,
            rejected,
            desirable,
            undesirable,
            _at_targets(owners, len(documents), rank_row, batch),
            rank_row.split.size if rank_row.split else 1,
            row.upload(np.array(stored), torch.float32) if known else None,
        )

    def sum(self, values: Tensor, group: "dist.ProcessGroup | None" = None) -> Tensor:
        """[documents]: each one's sum of the `values` at its targets, over all ranks of a split.

        Every rank gets the same, and so has the same loss. Their gradients are to be averaged,
        as DDP and FSDP do.
        """
        sums = torch.zeros(len(self.ids) + 1, dtype=torch.float32, device=values.device)
        sums = sums.index_add(0, self.of_target.flatten(), values.flatten().float())[:-1]
        if self.ranks == 1:
            return sums
        if not dist.is_initialized() or dist.get_world_size(group) != self.ranks:
            raise SettingsError(
                f"this batch is split over {self.ranks} ranks; give their process group as group="
            )
        summed: Tensor = _SumOverRanks.apply(sums, group)
        return summed


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, group: Any) -> Tensor:
        context.group, total = group, values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(gradient, context.group), None


def document_logprobs(
    logits: Tensor, batch: Mapping[str, Any], group: "dist.ProcessGroup | None" = None
) -> Tensor:
    """[documents]: the log-probability of each one's targets. Loss weights play no part.

    Under a split, all ranks of the sequence-parallel `group` must call it, and all get the same.
    """
    if "documents" not in batch:
        raise SettingsError(
            "this batch does not say its documents; give Collator per_document=True"
        )
    # Megatron's `labels` are shifted.
    labels = batch["shift_labels" if "shift_labels" in batch else "labels"]
    sums: Tensor = batch["documents"].sum(-token_losses(logits, labels), group)
    return sums


def with_shifted_labels(batch: dict[str, Any], rank_row: RankRow) -> dict[str, Any]:
    """In place of `labels`, with which a model's own loss would learn all targets alike."""
    if "loss_weights" in batch or "loss_mask" in batch:
        return batch
    labels = batch.pop("labels")
    batch["shift_labels"] = labels if "decoder_input_ids" in batch else labels.roll(-1, -1)
    weights = _at_targets(rank_row.row.target_weights(rank_row.per_sample), 0, rank_row, batch)
    return batch | {"loss_weights": weights, **rank_row.counted()}


def _at_targets(
    values: Tensor, elsewhere: int, rank_row: RankRow, batch: Mapping[str, Any]
) -> Tensor:
    """One value for each target of the unsplit row, placed where the batch predicts that target.

    Padded rows keep the targets in their order.
    """
    whole = rank_row.split or "shift_labels" not in batch
    labels = rank_row.row.shift_labels() if whole else batch["shift_labels"]
    placed = values.new_full(labels.shape, elsewhere).masked_scatter_(labels != IGNORE, values)
    return rank_row.local(placed) if whole else placed
