"""Writing one pack: token arrays are joined, and media members are copied unread."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from mmprep import storage
from mmprep.format.layouts import ModelInfo
from mmprep.format.meta import IGNORE, MediaItem, Meta
from mmprep.format.records import (
    CopiedMember,
    fetched_together,
    media_file,
    token_members,
    write_head,
    write_members,
)
from mmprep.pack.budgets import aligned
from mmprep.pack.settings import PackSettings
from mmprep.pack.stored import StoredDocument


def write_pack(
    out: storage.Writer,
    key: str,
    samples: Sequence[StoredDocument],
    settings: PackSettings,
    model: ModelInfo,
) -> None:
    tokens = token_members(_token_arrays(samples, settings, model))
    media, copies = _media(samples)
    documents = [document for sample in samples for document in sample.record.meta.documents]
    meta = Meta(documents, media, {name: fresh.member for name, fresh in tokens.items()})
    write_head(out, key, meta, tokens.values())
    write_members(out, key, fetched_together(copies))


def _token_arrays(
    samples: Sequence[StoredDocument], settings: PackSettings, model: ModelInfo
) -> dict[str, NDArray[np.integer]]:
    size = settings.seq_len
    lengths = np.array([sample.length for sample in samples])
    padded = aligned(lengths, settings.align)
    padded[-1] += size - padded.sum()
    starts = padded.cumsum() - padded
    arrays: dict[str, NDArray[np.integer]] = {
        "input_ids": np.full(size, model.pad_id, np.int32),
        "labels": np.full(size, IGNORE, np.int32),
        # Counting on through the padding: to a model, any other step would begin a new document.
        "position_ids": np.arange(size) - starts.repeat(padded),
    }
    if model.mrope:
        arrays["mrope_position_ids"] = np.empty((3, size), np.int32)
    for sample, start, length, room in zip(samples, starts, lengths, padded, strict=True):
        for name, values in sample.tokens.items():
            arrays[name][..., start : start + length] = values
        if model.mrope and room > length:
            after = sample.tokens["mrope_position_ids"].max() + 1 + np.arange(room - length)
            arrays["mrope_position_ids"][:, start + length : start + room] = after
    return {**arrays, "seqlens": lengths, "padded_seqlens": padded}


def _media(samples: Sequence[StoredDocument]) -> tuple[list[MediaItem], list[CopiedMember]]:
    items: list[MediaItem] = []
    copies = []
    for document, sample in enumerate(samples):
        for item in sample.record.meta.media:
            members = {}
            for name, member in item.members.items():
                members[name] = replace(member, file=media_file(len(items), name))
                offset = sample.offset + sample.record.offsets[member.file]
                copies.append(CopiedMember(members[name], sample.path, offset))
            spans = [(document, start, length) for _, start, length in item.spans]
            items.append(
                replace(item, members=members, spans=spans, block=(document, *item.block[1:]))
            )
    return items, copies
