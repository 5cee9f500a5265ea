"""The items of one document, as the processor gives them beside each other."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mmprep.errors import BadSample
from mmprep.format.layouts.processed import Processed
from mmprep.models.generic.part import ProcessedMedia, ProcessedPart
from mmprep.models.generic.processor import Unsupported
from mmprep.models.parts.base import EncodedMedia, MediaPart


def together(parts: Mapping[str, MediaPart], items: Sequence[EncodedMedia]) -> list[EncodedMedia]:
    """It may number them, pad them, or share a budget among them."""
    alone = [item for item in items if isinstance(item, ProcessedMedia)]
    owners = [p for item in alone if isinstance(p := parts[item.decoded.kind], ProcessedPart)]
    try:
        blocks, whole = owners[0].dialogue.blocks([item.decoded for item in alone])
        shares = _shares(alone, [part.layout for part in owners], whole)
        return [
            part.encoded(item.decoded, block, share, item.facts)
            if share is not item.outputs or block.runs != item.runs
            else replace(item, prompt=block.prompt, token_values=block.token_values)
            for part, item, block, share in zip(owners, alone, blocks, shares, strict=True)
        ]
    except Unsupported as why:
        raise BadSample(
            "unsupported_media",
            f"for these {len(items)} items together, the model's processor {why}; "
            "give each a record of its own",
        ) from None


def _shares(
    items: Sequence[ProcessedMedia], layouts: Sequence[Processed], whole: Mapping[str, Any]
) -> list[Mapping[str, Tensor]]:
    """Each item's tensors: those that it has alone, unless they do not join to `whole`."""
    shares = [item.outputs for item in items]
    for name in {name for share in shares for name in share} | whole.keys():
        holders = [n for n, share in enumerate(shares) if name in share]
        if not holders or not isinstance(values := whole.get(name), Tensor):
            raise Unsupported(f"gives {name} otherwise than for each alone")
        layout, pieces = layouts[holders[0]], [shares[n][name] for n in holders]
        if torch.equal(layout.joined(name, pieces), values):
            continue
        axis = layout.arguments[name].axis
        sizes = [piece.shape[axis] for piece in pieces]
        if sum(sizes) != values.shape[axis]:
            raise Unsupported(f"gives other {name} than for each alone")
        for n, piece in zip(holders, values.split(sizes, axis), strict=True):
            shares[n] = {**shares[n], name: piece}
    return shares
