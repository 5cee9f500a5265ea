"""A row becomes the arguments that each kind of trainer's model takes, and their loss."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from mmprep.format.batching import PACKED, Batching
from mmprep.format.meta import IGNORE
from mmprep.format.model import FRACTION, MROPE_FRACTIONS, ModelInfo
from mmprep.models.isolation import WITHHELD
from mmprep.stream.media import EncoderBatch
from mmprep.stream.parallel.splits import Indices, Split, SplitRow
from mmprep.stream.preset_batches import PRESET_TRAINERS
from mmprep.stream.row import Row

_TOKEN_TYPES = {"image": 1, "video": 2, "audio": 3, "speech": 3}


@dataclass(frozen=True)
class RankRow:
    """A row as one rank sees it. Labels are shifted and positions counted before the split."""

    row: Row
    model: ModelInfo
    per_sample: bool
    split: Split | None
    expanded: Row
    """What the decoder sees. It is `row`, unless that has its placeholders collapsed."""
    batching: Batching = PACKED
    dtype: torch.dtype = torch.float32
    encoders: Sequence[EncoderBatch] = ()
    """For a trainer that takes media in a form of its own. One without items is for its dummy."""
    spans: Sequence[tuple[int, int, int]] = ()
    """Of the placeholders in `expanded`."""

    @cached_property
    def token_index(self) -> Indices:
        """Of all ranks."""
        return (self.split or _WHOLE).token_index(self.row.padded_lengths)

    @cached_property
    def index(self) -> Tensor:
        return self.row.upload(self.token_index[(self.split or _WHOLE).rank])

    def local(self, values: Tensor) -> Tensor:
        """[..., T] becomes [..., 1, this rank's tokens]."""
        return (values.index_select(-1, self.index) if self.split else values).unsqueeze(-2)

    def family_arrays(self, arrange: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        arrays = (array for array in self.model.family_arrays if array != MROPE_FRACTIONS)
        return {array.name: arrange(self.row.tokens[array.name]) for array in arrays}

    @property
    def mrope_positions(self) -> Tensor:
        positions = self.row.tokens["mrope_position_ids"]
        fractions = self.row.tokens.get(MROPE_FRACTIONS.name)
        return positions if fractions is None else positions + fractions * FRACTION

    def counted(self) -> dict[str, Any]:
        return {"num_items_in_batch": count(self.row.targets, self.per_sample)}


_WHOLE = Split("contiguous", 1, 0)


def count(targets: list[int], per_sample: bool) -> int:
    """What the weights of documents with so many targets sum to."""
    return sum(map(bool, targets) if per_sample else targets)


def token_types(ids: Tensor, model: ModelInfo) -> Tensor:
    kinds = (_TOKEN_TYPES[kind] * (ids == layout.token_id) for kind, layout in model.media.items())
    return sum(kinds, torch.zeros_like(ids))


def _inputs(
    rank_row: RankRow, arrange: Callable[[Tensor], Tensor], shifted: bool
) -> dict[str, Any]:
    """What transformers' models take for each token. `arrange` makes the axis of the batch."""
    tokens = rank_row.row.tokens
    ids, positions = arrange(tokens["input_ids"]), tokens["position_ids"]
    # With a cache, documents silently attend to each other.
    batch: dict[str, Any] = {"input_ids": ids, "use_cache": False}
    if rank_row.model.mrope:
        # The plain counter comes first: the model finds the documents' boundaries in it.
        positions = torch.cat([positions[None], rank_row.mrope_positions])
        if rank_row.batching.token_types:
            batch["mm_token_type_ids"] = token_types(ids, rank_row.model)
    batch["position_ids"] = arrange(positions)
    batch |= rank_row.family_arrays(arrange)
    if not shifted:
        return batch | {"labels": arrange(tokens["labels"])}
    # No `labels`: a model's own loss would ignore the weights, and some would shift again.
    return batch | {
        "shift_labels": arrange(rank_row.row.shift_labels()),
        "loss_weights": arrange(rank_row.row.loss_weights(rank_row.per_sample)),
        **rank_row.counted(),
    }


def _hf(rank_row: RankRow) -> dict[str, Any]:
    batch = _inputs(
        rank_row, rank_row.local, shifted=rank_row.per_sample or rank_row.split is not None
    )
    queries, keys, more = (rank_row.split or _WHOLE).offsets(rank_row.row.padded_lengths)
    for side, offsets in (("q", queries), ("k", keys)):
        batch[f"cu_seq_lens_{side}"] = rank_row.row.upload(offsets, torch.int32)
        batch[f"max_length_{side}"] = int(np.diff(offsets).max())
    if rank_row.split:
        batch["token_index"] = rank_row.index[None]
        batch["split_row"] = _split_row(rank_row.row, rank_row.split)
    else:  # `SplitModel` calls an encoder without them anyway.
        for key in WITHHELD.get(rank_row.model.model_type, ()):
            del batch[key]
    if rank_row.batching.masks:
        batch["attention_mask"] = _layer_masks(rank_row)
    if rank_row.batching.obstacle:  # It has passed a trial, and such kernels go by this.
        batch["seq_idx"] = _document_numbers(rank_row.row)[None]
    return batch | more


def _split_row(row: Row, split: Split) -> SplitRow:
    ids = row.tokens["input_ids"]
    checksum = ids.mul(torch.arange(1, len(ids) + 1, device=ids.device)).sum()
    return SplitRow(split, tuple(row.padded_lengths), checksum)


def _document_numbers(row: Row) -> Tensor:
    return row.upload(np.arange(len(row.lengths)).repeat(row.padded_lengths), torch.int32)


def _layer_masks(rank_row: RankRow) -> dict[str, Tensor]:
    """[1, 1, T, T] for each type of layer: 0 where a token attends, as eager and SDPA take it."""
    documents = _document_numbers(rank_row.row)
    places = torch.arange(len(documents), device=documents.device)
    types = token_types(rank_row.row.tokens["input_ids"], rank_row.model)
    pictures = (types == _TOKEN_TYPES["image"]) | (types == _TOKEN_TYPES["video"])
    blocks = (~pictures).cumsum(0)  # The same along a run of placeholders.
    together, masks = documents[:, None] == documents, {}
    for name, rule in rank_row.batching.masks.items():
        seen = places[:, None] >= places
        if rule.blocks:
            seen |= (blocks[:, None] == blocks) & pictures[:, None] & pictures
        if rule.window:
            seen &= places[:, None] - rule.window < places
        mask = torch.full(
            seen.shape, torch.finfo(rank_row.dtype).min, dtype=rank_row.dtype, device=seen.device
        )
        masks[name] = mask.masked_fill_(seen & together, 0)[None, None]
    return masks


def _in_rows(
    row: Row, starts: Indices, lengths: Indices
) -> tuple[Callable[[Tensor], Tensor], Tensor]:
    """What gives each of these stretches a row, and the mask of their tokens."""
    columns = np.arange(lengths.max())
    real = columns < lengths[:, None]
    index = row.upload(np.where(real, starts[:, None] + columns, 0))
    return lambda values: values[..., index], row.upload(real)


def _filled(batch: dict[str, Any], mask: Tensor, model: ModelInfo) -> dict[str, Any]:
    padding = {"shift_labels": IGNORE, "loss_weights": 0, "mm_token_type_ids": 0}
    padding |= {a.name: a.padding for a in model.row_arrays if a.padding is not None}
    return {
        name: values.masked_fill(mask == 0, padding[name]) if name in padding else values
        for name, values in batch.items()
    }


def _padded(rank_row: RankRow) -> dict[str, Any]:
    """One document a row, with a mask, where packed ones would not stay apart."""
    row = rank_row.row
    arrange, mask = _in_rows(row, row.starts()[:-1], np.array(row.lengths))
    batch = _filled(_inputs(rank_row, arrange, rank_row.per_sample), mask, rank_row.model)
    if rank_row.batching.obstacle:
        del batch["position_ids"]
    return batch | {"attention_mask": mask}


def encoder_decoder(rank_row: RankRow, prompts: Sequence[int]) -> dict[str, Any]:
    """`prompts` has how many of each document's tokens are the encoder's.

    Such a model's `labels` are shifted already: they stand where they are predicted.
    """
    row, model, lengths = rank_row.row, rank_row.model, np.array(prompts)
    starts, batch = row.starts()[:-1], dict[str, Any](use_cache=False)
    if lengths.any():
        arrange, mask = _in_rows(row, starts, lengths)
        inputs = {"input_ids": arrange(row.tokens["input_ids"]), **rank_row.family_arrays(arrange)}
        batch |= _filled(inputs, mask, model) | {"attention_mask": mask}
    arrange, mask = _in_rows(row, starts + lengths, row.lengths - lengths - 1)
    decoder = {"input_ids": arrange(row.tokens["input_ids"])}
    decoder["shift_labels" if rank_row.per_sample else "labels"] = arrange(row.shift_labels())
    if rank_row.per_sample:
        decoder["loss_weights"] = arrange(row.loss_weights(per_sample=True))
        batch |= rank_row.counted()
    decoder = _filled(decoder, mask, model)
    return batch | {"decoder_input_ids": decoder.pop("input_ids")} | decoder


def _megatron(rank_row: RankRow, for_core: bool = False) -> dict[str, Any]:
    # The offsets go to the decoder's attention, which runs after the features have been inserted.
    row, whole = rank_row.row, rank_row.expanded
    # Padding counts as part of its document, as in Megatron-LM: for padding between documents,
    # TransformerEngine has no kernel before sm90.
    offsets = row.upload(whole.starts(), torch.int32)
    positions = rank_row.mrope_positions if rank_row.model.mrope else row.tokens["position_ids"]
    if for_core and rank_row.model.mrope and rank_row.split and rank_row.split.size > 1:
        # Megatron-Core keeps pieces r and 2W-1-r of 2W, and then needs the whole row's, from which
        # it picks those of each document. So the first W pieces are the row's first half.
        halves = positions.unflatten(-1, (2, -1)).repeat_interleave(rank_row.split.size, -2)
        positions = halves.flatten(-2)[:, None]
    else:
        positions = rank_row.local(positions)
    batch = {
        "tokens": rank_row.local(row.tokens["input_ids"]),
        "labels": rank_row.local(row.shift_labels()).clamp(min=0),
        "loss_mask": rank_row.local(row.loss_weights(rank_row.per_sample)),
        "position_ids": positions,
        **rank_row.family_arrays(rank_row.local),
        # Global, even under a split: TransformerEngine divides them itself.
        "packed_seq_params": {
            "qkv_format": "thd",
            "cu_seqlens_q": offsets,
            "cu_seqlens_kv": offsets,
            "cu_seqlens_q_padded": offsets,
            "cu_seqlens_kv_padded": offsets,
            "max_seqlen_q": max(whole.padded_lengths),
            "max_seqlen_kv": max(whole.padded_lengths),
        },
        **rank_row.counted(),
    }
    return batch | {"token_index": rank_row.index[None]} if rank_row.split else batch


TRAINERS: dict[str, Callable[[RankRow], dict[str, Any]]] = {
    "hf": _hf,
    "padded": _padded,
    "megatron": _megatron,
    "megatron-bridge": _megatron,
    "megatron-core": partial(_megatron, for_core=True),
    **PRESET_TRAINERS,
}


def batch_loss(
    logits: Tensor, batch: Mapping[str, Any], total: int | Tensor | None = None
) -> Tensor:
    """This rank's term of the mean: the terms of all ranks and accumulation steps sum to it.

    `total` is `Collator.count` summed over the step's rows; by default, this row's count alone.
    Without targets the term is 0, and still leads back to every parameter.
    """
    return weighted_mean(token_losses(logits, batch["shift_labels"]), batch, total)


def token_losses(logits: Tensor, shift_labels: Tensor) -> Tensor:
    """In the shape of `shift_labels`, and 0 without a target."""
    if logits.ndim == 3 and len(logits) == len(shift_labels):  # GIT puts its image's first.
        logits = logits[:, -shift_labels.shape[-1] :]
    losses = cross_entropy(logits.flatten(0, -2).float(), shift_labels.flatten(), reduction="none")
    return losses.view_as(shift_labels)


def weighted_mean(
    losses: Tensor, batch: Mapping[str, Any], total: int | Tensor | None = None
) -> Tensor:
    total = batch["num_items_in_batch"] if total is None else total
    return losses.flatten().mul(batch["loss_weights"].flatten()).sum().div(total + (total == 0))
