"""Batches for the trainers behind the presets, as their own collators give them.

None of them takes a packed row, so each document gets a row, padded on the right.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from mmprep.errors import SettingsError
from mmprep.format.meta import IGNORE, MediaItem
from mmprep.format.model import ModelInfo
from mmprep.stream.media import EncoderBatch, encoder_batches
from mmprep.stream.row import Row

if TYPE_CHECKING:
    from mmprep.stream.batches import RankRow


@dataclass(frozen=True)
class PresetTrainer:
    build: Callable[[RankRow], dict[str, Any]]
    layout: str
    """The tag of the layout that its media must have."""
    sentinels: Mapping[str, int] = field(default_factory=dict)
    """By kind, the ids that its code looks for. Without any, it takes them from its tokenizer."""

    def require_fit(self, name: str, model: ModelInfo) -> None:
        """Some would not find other placeholders, and train on the text alone."""
        fits = all(
            layout.tag() == self.layout
            and layout.token_id == self.sentinels.get(kind, abs(layout.token_id))
            for kind, layout in model.media.items()
        )
        if not (fits and is_preset(model, name)):
            raise SettingsError(
                f'trainer="{name}" takes the shards of `encode --preset {name}`, with its own '
                "placeholders and kind of media; encode again with that, or choose another trainer"
            )

    def __call__(self, rank_row: RankRow) -> dict[str, Any]:
        if rank_row.per_sample:
            raise SettingsError('this trainer computes a loss of its own; remove mean="sample"')
        if not all(pack.has_media for e in rank_row.encoders for pack, _ in e.items):
            raise SettingsError("this trainer takes the media in all stages; remove media=False")
        return self.build(rank_row)


def is_preset(model: ModelInfo, name: str) -> bool:
    """A family may have the same name, but then the model has a type."""
    return model.family == name and not model.model_type


def _in_rows(row: Row, values: Tensor, padding: int) -> Tensor:
    documents = zip(values.split(row.padded_lengths), row.lengths, strict=True)
    return pad_sequence([d[:length] for d, length in documents], True, padding)


def _tokens(row: Row) -> dict[str, Any]:
    ids = row.tokens["input_ids"]
    return {
        "input_ids": _in_rows(row, ids, row.model.pad_id),
        "labels": _in_rows(row, row.tokens["labels"], IGNORE),
        "attention_mask": _in_rows(row, torch.ones_like(ids, dtype=torch.bool), False),
    }


def _collapsed(rank_row: RankRow) -> dict[str, Any]:
    return _tokens(rank_row.expanded.collapsed(rank_row.spans))


def _tensors(rank_row: RankRow, encoder: EncoderBatch) -> dict[str, Tensor]:
    """Without items, those of the dummy."""
    return encoder.tensors(encoder.items, rank_row.row.tokens["input_ids"].device, rank_row.dtype)


def _items(encoder: EncoderBatch) -> list[MediaItem]:
    dummies = encoder.layout.dummy(encoder.kind, torch.device("meta"))
    return [item for _, item in encoder.items] or [dummy.meta for dummy in dummies]


def _tiles(item: MediaItem) -> int:
    return item.shape("pixels")[0] if item.members else 1


def _vila(rank_row: RankRow) -> dict[str, Any]:
    tiles, block_sizes = list[Tensor](), list[tuple[int, ...] | None]()
    for encoder in rank_row.encoders:  # Frames are images to it, so there is at most one.
        tensors = _tensors(rank_row, encoder)
        tiles += tensors["pixel_values"]
        for item in _items(encoder):
            in_scales = "block_sizes" in tensors and item.kind == "image" and item.grid
            block_sizes += [item.grid] if in_scales else [None] * _tiles(item)
    return _collapsed(rank_row) | {
        "media": {"image": tiles, "video": []},
        "media_config": {"image": {"block_sizes": block_sizes}, "video": {}},
    }


def _flamingo(rank_row: RankRow) -> dict[str, Any]:
    sounds, features, embeddings = list[Tensor](), list[Tensor](), list[Tensor]()
    for encoder in rank_row.encoders:
        if encoder.kind == "audio":
            tensors = _tensors(rank_row, encoder)
            if not encoder.items:  # It rounds to tens, and with no token would skip the encoder.
                tensors["input_embedding_mask"][:, :10] = 1
            sounds += tensors["input_features"]
            features += tensors["input_features_mask"][:, None]
            embeddings += tensors["input_embedding_mask"].float()
        elif encoder.items:
            raise SettingsError(
                "Audio Flamingo 3 has no encoder for `speech`, and would ignore it; "
                "ingest those files as `sound`"
            )
    return _collapsed(rank_row) | {
        "media": {"sound": sounds},
        "media_config": {"sound": {}},
        "media_meta": {"sound_feature_masks": features, "sound_embed_masks": embeddings},
    }


def _longvu(rank_row: RankRow) -> dict[str, Any]:
    """It takes an entry for each placeholder, and a blank one for each row without any."""
    (encoder,) = rank_row.encoders or encoder_batches([], rank_row.model)
    tensors = _tensors(rank_row, encoder)
    towers = [values for key, values in tensors.items() if key.startswith("pixel_values")]
    items = [item for _, item in encoder.items]
    counts = [_tiles(item) for item in _items(encoder)]
    pieces = zip(*(tower.split(counts) for tower in towers), strict=True)
    entries, sizes = [], list[tuple[int, ...]]()
    for document in range(len(rank_row.row.lengths)):
        shown = [item for item in items if item.block[0] == document]
        for item in shown:
            if len(item.spans) != 1:
                raise SettingsError(
                    "LongVU takes one placeholder for an image or a video; "
                    "encode again without --image-mode and --template"
                )
            height, width = item.source_size or towers[0].shape[-2:]
            is_video = item.kind == "video"
            entries.append([frames if is_video else frames[0] for frames in next(pieces)])
            # Its dataset and its inference both give a video's height first.
            sizes.append((height, width) if is_video else (width, height))
        if not shown:
            entries.append([torch.zeros_like(tower[0]) for tower in towers])
            sizes.append(tuple(towers[0].shape[-2:]))
    alike = len({entry[0].shape for entry in entries}) == 1
    images = [torch.stack(tower) if alike else list(tower) for tower in zip(*entries, strict=True)]
    return _collapsed(rank_row) | {"images": images, "image_sizes": sizes}


def _nemo(rank_row: RankRow) -> dict[str, Any]:
    row = rank_row.expanded
    more = 0, -max(row.lengths) % 64

    def rows(values: Tensor, padding: int) -> Tensor:
        return pad(_in_rows(row, values, padding), more, value=padding)

    batch = {
        "input_ids": rows(row.tokens["input_ids"], 0),
        "labels": rows(row.shift_labels(), IGNORE),
        "loss_mask": rows(row.loss_weights(per_sample=False), 0),
    }
    for encoder in rank_row.encoders:
        batch |= _tensors(rank_row, encoder)
    return batch


def _mindspeed(rank_row: RankRow) -> dict[str, Any]:
    (encoder,) = rank_row.encoders or encoder_batches([], rank_row.model)
    batch, tensors = _tokens(rank_row.expanded), _tensors(rank_row, encoder)
    if not encoder.items:  # It encodes a tile whose flag is 0, and needs no tokens for it.
        tensors["image_flags"].zero_()
        batch = {key: values[:-1] for key, values in batch.items()} if rank_row.encoders else batch
    return batch | {key: tensors[key] for key in ("pixel_values", "image_flags")}


PRESET_TRAINERS = {
    "vila": PresetTrainer(_vila, "tiles"),
    "audio-flamingo-3": PresetTrainer(_flamingo, "mel_windows"),
    "longvu": PresetTrainer(_longvu, "tiles", {"image": -200, "video": -200}),
    "nemo-qwen2-vl": PresetTrainer(_nemo, "patches", {"image": -200, "video": -300}),
    "mindspeed-internvl": PresetTrainer(_mindspeed, "tiles"),
}
