"""Pictures at their own aspect ratio, as a grid of patches."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from mmprep.format.layouts.base import (
    Comparison,
    DeviceMedia,
    Layout,
    MediaRows,
    Misshapen,
    Normalisation,
    PartSettings,
    checked_shape,
    config_side,
    from_host,
    white_square,
)
from mmprep.format.meta import MediaItem

if TYPE_CHECKING:
    import torch


class Patches(Layout, frozen=True, tag="patches"):
    """`pixels` [frames, H, W, 3] become one row per patch, in merge-block order."""

    normalisation: Normalisation
    patch_size: int
    temporal_patch_size: int
    merge_size: int
    grid_key: str
    seconds_key: str | None = None

    def expand(self, items: Sequence[DeviceMedia], dtype: torch.dtype) -> dict[str, Any]:
        import torch

        side, merge, group = self.patch_size, self.merge_size, self.temporal_patch_size
        device = items[0].tensors["pixels"].device
        counts = [item.meta.cost for item in items]
        values = torch.empty((sum(counts), 3, group, side, side), dtype=dtype, device=device)
        for item, target in zip(items, values.split(counts), strict=True):
            pixels = item.tensors["pixels"]
            frames, height, width, _ = pixels.shape
            if frames > 1 and frames % group:
                pixels = torch.cat([pixels, pixels[-1:].expand(-frames % group, -1, -1, -1)])
            # A single frame is normalised once, and doubled only by the copy below.
            depth = 1 if frames == 1 else group
            rows, columns = height // (side * merge), width // (side * merge)
            blocks = pixels.view(-1, depth, rows, merge, side, columns, merge, side, 3)
            # Time, block row, block column, row and column within it; then channel, frame, y, x.
            patches = self.normalisation.apply(blocks.permute(0, 2, 5, 3, 6, 8, 1, 4, 7), 5)
            target.copy_(patches.view(-1, 3, depth, side, side))
        result = {
            self.values_key: values.flatten(1),
            self.grid_key: from_host([item.meta.grid for item in items], torch.int64, device),
        }
        if self.seconds_key:
            seconds = [item.meta.seconds_per_grid for item in items]
            result[self.seconds_key] = from_host(seconds, torch.float32, device)
        return result

    def dummy(self, kind: str, device: torch.device) -> list[DeviceMedia]:
        side = self.merge_size
        tensors, grid = {"pixels": white_square(side * self.patch_size, device)}, (1, side, side)
        return [DeviceMedia.dummy(kind, 1, tensors, side * side, grid=grid, seconds_per_grid=1.0)]

    def feature_count(self, item: MediaItem, settings: PartSettings) -> int:
        frames, height, width, _ = checked_shape(item, "pixels", "uint8", None, None, None, 3)
        side = self.patch_size
        grid = -(-frames // self.temporal_patch_size), height // side, width // side
        if height % (side * self.merge_size) or width % (side * self.merge_size):
            raise Misshapen(f"is {width}x{height}, which is no whole number of merged patches")
        if (item.grid, item.cost) != (grid, math.prod(grid)):
            raise Misshapen(f"has the grid {item.grid} and cost {item.cost}, but pixels for {grid}")
        return math.prod(grid) // self.merge_size**2

    def comparisons(self, kind: str, config: Any, settings: PartSettings) -> Iterator[Comparison]:
        vision = getattr(config, "vision_config", None)
        yield f"the {kind} patch size", self.patch_size, config_side(vision, "patch_size")
        yield f"the {kind} merge size", self.merge_size, config_side(vision, "spatial_merge_size")
        frames = config_side(vision, "temporal_patch_size")
        yield f"the {kind} temporal patch size", self.temporal_patch_size, frames
        if rate := settings.get("tokens_per_second"):
            yield "tokens_per_second", rate, getattr(vision, "tokens_per_second", None)

    def merged_grid(self, item: MediaItem) -> tuple[int, int] | None:
        if not (item.grid and len(item.grid) == 3):
            return None
        return max(1, item.grid[1] // self.merge_size), max(1, item.grid[2] // self.merge_size)


class OmniPatches(Patches, frozen=True, tag="omni_patches"):
    """For a video that may have its own sound between its frames."""

    def expand_rows(self, rows: MediaRows, width: int, dtype: torch.dtype) -> dict[str, Any] | None:
        """Only `generate` needs this: it counts the positions itself, by one rule for a batch."""
        items = [item for row in rows for item in row]
        if not any(item.meta.with_sound for item in items):
            return None
        return self.expand(items, dtype) | {"use_audio_in_video": True}

    def prompt_conflict(self, items: Sequence[MediaItem]) -> str | None:
        mixed = len({item.with_sound for item in items}) > 1
        return "videos with their sound and videos without" if mixed else None
