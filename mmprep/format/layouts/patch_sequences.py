"""Pictures at their own aspect ratio, each as a padded sequence of patches, as in Gemma 4."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from mmprep.format.layouts.base import (
    Comparison,
    DeviceMedia,
    Layout,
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


class PatchSequences(Layout, frozen=True, tag="patch_sequences"):
    """`pixels` [frames, H, W, 3] become [all frames, patches, a patch's y, x and channel].

    An item's `cost` counts its patches with their padding, which is its budget's.
    """

    normalisation: Normalisation
    patch_size: int
    pooling: int
    """The side of the square of patches that becomes one token."""
    positions_key: str
    """[all frames, patches, 2]: each patch's column and row, or -1 for padding."""
    frames_key: str | None = None

    def expand(self, items: Sequence[DeviceMedia], dtype: torch.dtype) -> dict[str, Any]:
        import torch

        side, stored = self.patch_size, [item.tensors["pixels"] for item in items]
        counts, device = [len(pixels) for pixels in stored], stored[0].device
        length = max(item.meta.cost // count for item, count in zip(items, counts, strict=True))
        values = torch.zeros((sum(counts), length, 3 * side**2), dtype=dtype, device=device)
        positions = torch.full((sum(counts), length, 2), -1, device=device)
        for pixels, target, places in zip(
            stored, values.split(counts), positions.split(counts), strict=True
        ):
            rows, columns = pixels.shape[1] // side, pixels.shape[2] // side
            patches = pixels.view(-1, rows, side, columns, side, 3).transpose(2, 3)
            number = torch.arange(rows * columns, device=device)
            target[:, : len(number)] = self.normalisation.apply(patches, 5).flatten(3).flatten(1, 2)
            places[:, : len(number)] = torch.stack([number % columns, number // columns], -1)
        result = {self.values_key: values, self.positions_key: positions}
        if self.frames_key:
            result[self.frames_key] = from_host(counts, torch.int64, device)
        return result

    def dummy(self, kind: str, device: torch.device) -> list[DeviceMedia]:
        pixels = white_square(self.pooling * self.patch_size, device)
        return [DeviceMedia.dummy(kind, 1, {"pixels": pixels}, self.pooling**2)]

    def feature_count(self, item: MediaItem, settings: PartSettings) -> int:
        frames, height, width, _ = checked_shape(item, "pixels", "uint8", None, None, None, 3)
        step = self.pooling * self.patch_size
        if (
            height % step
            or width % step
            or frames * height * width > item.cost * self.patch_size**2
        ):
            raise Misshapen(f"is {width}x{height}, which is no pooled patches within {item.cost}")
        return frames * height * width // step**2

    def comparisons(self, kind: str, config: Any, settings: PartSettings) -> Iterator[Comparison]:
        vision = getattr(config, "vision_config", None)
        yield f"the {kind} patch size", self.patch_size, config_side(vision, "patch_size")
        yield f"the {kind} pooling", self.pooling, config_side(vision, "pooling_kernel_size")
