"""Tiles that the text attends to through a mask, as in Mllama."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from mmprep.errors import SettingsError
from mmprep.format.layouts.base import MediaRows, from_host
from mmprep.format.layouts.processed import Processed
from mmprep.format.meta import MediaItem

if TYPE_CHECKING:
    import torch


class CrossAttended(Processed, frozen=True, tag="cross_attended"):
    """A token sees the image before it, or all of a group with no text between them."""

    def expand_rows(self, rows: MediaRows, width: int, dtype: torch.dtype) -> dict[str, Any] | None:
        import torch

        if conflict := self.conflict([[item.meta for item in items] for items in rows]):
            raise SettingsError(f"this model cannot take {conflict} in one batch; keep them apart")
        tensors = super().expand_rows(rows, width, dtype)
        assert tensors
        tiles = tensors["aspect_ratio_mask"]  # [rows, images, tiles]
        extents = [_seen_by([item.meta.block[1] for item in items], width) for items in rows]
        starts, stops = from_host(extents, torch.int64, tiles.device)[:, None].unbind(-1)
        tokens = torch.arange(width, device=tiles.device)[:, None]
        seen = (starts <= tokens) & (tokens < stops)  # [rows, tokens, images]
        return tensors | {"cross_attention_mask": seen[..., None] * tiles[:, None]}

    def conflict(self, documents: Sequence[Sequence[MediaItem]]) -> str | None:
        """The tokens before a row's first image attend to all of its images, padding included."""
        counts = sorted({len(items) for items in documents})
        return f"documents with {counts[0]} and with {counts[1]} images" if counts[1:] else None


def _seen_by(starts: list[int], width: int) -> list[tuple[int, int]]:
    """
    >>> _seen_by([1, 2, 6], 9)
    [(1, 6), (2, 6), (6, 9)]
    """
    stops = [width] * len(starts)
    for n in reversed(range(len(starts) - 1)):
        stops[n] = stops[n + 1] if starts[n + 1] == starts[n] + 1 else starts[n + 1]
    return list(zip(starts, stops, strict=True))
