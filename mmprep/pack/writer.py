"""Writing one pack: token arrays are joined, and media members are checked and copied."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from mmprep import storage
from mmprep.errors import RunError
from mmprep.format.dense import concatenated
from mmprep.format.media_store import MediaFinder, key_in_part
from mmprep.format.meta import MediaItem, Meta
from mmprep.format.model import POSITIONS, ModelInfo
from mmprep.format.records import (
    CopiedMember,
    fetched_together,
    media_file,
    token_members,
    write_head,
    write_members,
)
from mmprep.pack.budgets import aligned
from mmprep.pack.document import StoredDocument
from mmprep.pack.settings import PackSettings


def write_pack(
    out: storage.Writer,
    key: str,
    samples: Sequence[StoredDocument],
    settings: PackSettings,
    model: ModelInfo,
    finder: MediaFinder,
) -> int:
    """Returns the pack's checksum."""
    if model.has_conflicts and (conflict := model.conflict([sample.media for sample in samples])):
        raise RunError(
            f"{model.name} cannot take {conflict} in one batch; add --layout rows, or pack "
            "them into folders of their own"
        )
    tokens = token_members(_token_arrays(samples, settings, model))
    media, copies = _media(samples, finder, settings.media == "link")
    documents = [document for sample in samples for document in sample.meta.documents]
    meta = Meta(documents, media, {name: fresh.member for name, fresh in tokens.items()})
    checksum = write_head(out, key, meta, tokens.values())
    write_members(out, key, fetched_together(copies))
    return checksum


def _token_arrays(
    samples: Sequence[StoredDocument], settings: PackSettings, model: ModelInfo
) -> dict[str, NDArray[np.integer]]:
    size = settings.seq_len
    lengths = np.array([sample.length for sample in samples])
    padded = aligned(lengths, settings.align)
    padded[-1] += size - padded.sum()
    starts = padded.cumsum() - padded
    # Each document's own positions, counting on through its padding.
    positions = np.arange(size) - starts.repeat(padded)
    is_padding = positions >= lengths.repeat(padded)
    real, padding = np.flatnonzero(~is_padding), np.flatnonzero(is_padding)
    joined = concatenated([sample.tokens for sample in samples])
    arrays: dict[str, NDArray[np.integer]] = {}
    for array in model.row_arrays:
        if array == POSITIONS:
            arrays[array.name] = positions
            continue
        row = arrays[array.name] = np.full(array.shape(size), array.padding or 0, np.int32)
        values = joined[array.name]
        for into, given in zip(row.reshape(-1, size), values.reshape(-1, len(real)), strict=True):
            into[real] = given
        if array.padding is None:
            highest = values.reshape(-1, len(real)).max(axis=0)
            following = np.maximum.reduceat(highest, lengths.cumsum() - lengths) + 1
            row[..., padding] = (following - lengths).repeat(padded - lengths) + positions[padding]
    return {**arrays, "seqlens": lengths, "padded_seqlens": padded}


def _media(
    samples: Sequence[StoredDocument], finder: MediaFinder, link: bool
) -> tuple[list[MediaItem], list[CopiedMember]]:
    items: list[MediaItem] = []
    copies = []
    for document, sample in enumerate(samples):
        for item in sample.meta.media:
            members = {
                name: replace(member, file=media_file(len(items), name))
                for name, member in item.members.items()
            }
            if link and members and not item.stored:
                item = replace(item, stored=key_in_part(sample, item))
            elif members and not link:
                path, start = finder.locate(sample, item)
                for name, member in item.members.items():
                    offset = start + sample.offsets[member.file] - sample.start_of(item)
                    copies.append(CopiedMember(members[name], path, offset))
            spans = [(document, start, length) for _, start, length in item.spans]
            item = replace(item, members=members, spans=spans, block=(document, *item.block[1:]))
            items.append(item if link else replace(item, stored=None, store=0))
    return items, copies
