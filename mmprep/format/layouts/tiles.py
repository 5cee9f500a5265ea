"""Pictures as squares of one size: the tiles of an image, or the frames of a video."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct

from mmprep.errors import RunError
from mmprep.format.layouts.base import (
    PREVIEW_FRAMES,
    DeviceMedia,
    Layout,
    Misshapen,
    Normalisation,
    Panel,
    PartSettings,
    ReadTensor,
    change_pixels,
    checked_shape,
    from_host,
    preview_frames,
    white_square,
)
from mmprep.format.meta import MediaItem

if TYPE_CHECKING:
    import torch
    from torch import Tensor


class Tower(Struct, frozen=True):
    """A further vision encoder, which sees the same tiles at its own size."""

    member: str
    values_key: str
    normalisation: Normalisation
    size: int


class Tiles(Layout, frozen=True, tag="tiles"):
    """`pixels` [tiles or frames, S, S, 3] become [all tiles, 3, S, S], in the shape of `form`.

    Kinds that have one `values_key` share that tensor, in token order.
    """

    normalisation: Normalisation
    size: int
    tokens_per_tile: int
    """Before what the model adds or removes for a whole item. An item's `spans` are exact."""
    form: Literal["row", "flat", "videos"] = "row"
    """A first axis of 1, none, or one of videos that all have `frames` frames."""
    frames: int | None = None
    towers: tuple[Tower, ...] = ()
    sizes_key: str | None = None
    """[items, 2]: the height and width that each item's tiles were cut from."""
    counts_key: str | None = None
    """[items]: how many tiles or frames each has."""
    grids_key: str | None = None
    """[items, 2]: each item's `grid`, or zeros."""
    flags_key: str | None = None
    """[all tiles]: ones."""
    documents_key: str | None = None
    """How many images each document has that has any.

    Such a model reads a 1 as an image in tiles, and more as that many single squares. It also ends
    each item with a newline.
    """
    listed: tuple[str, ...] = ()
    """Members whose shapes vary. Each becomes a list of the items' own tensors, under its name."""

    def expand(self, items: Sequence[DeviceMedia], dtype: torch.dtype) -> dict[str, Any]:
        import torch

        values = _stack(items, "pixels", self.normalisation, dtype)
        first_axes = {"row": (1, -1), "flat": (-1,), "videos": (len(items), -1)}[self.form]
        result: dict[str, Any] = {self.values_key: values.unflatten(0, first_axes)}
        for tower in self.towers:
            result[tower.values_key] = _stack(items, tower.member, tower.normalisation, dtype)
        for name in self.listed:
            result[name] = [item.tensors[name] for item in items]

        def add(key: str, numbers: object) -> None:
            result[key] = from_host(numbers, torch.int64, values.device)

        if self.sizes_key:
            sizes = [item.meta.input_size or item.meta.source_size for item in items]
            add(self.sizes_key, [size or (self.size, self.size) for size in sizes])
        if self.counts_key:
            add(self.counts_key, [len(item.tensors["pixels"]) for item in items])
        if self.grids_key:
            add(self.grids_key, [item.meta.grid or (0, 0) for item in items])
        if self.flags_key:
            add(self.flags_key, [1] * len(values))
        if self.documents_key:
            add(self.documents_key, _images_per_document(items))
        return result

    def dummy(self, kind: str, device: torch.device) -> list[DeviceMedia]:
        import torch

        sides = {"pixels": self.size} | {tower.member: tower.size for tower in self.towers}
        tensors = {name: white_square(side, device) for name, side in sides.items()}
        tensors |= {name: torch.empty(0, device=device) for name in self.listed}
        newline = self.form == "videos" or self.groups_by_document
        item = DeviceMedia.dummy(kind, self.tokens_per_tile + newline, tensors)
        return [item, item] if self.groups_by_document else [item]

    def feature_count(self, item: MediaItem, settings: PartSettings) -> int:
        tiles = checked_shape(item, "pixels", "uint8", self.frames, self.size, self.size, 3)[0]
        for tower in self.towers:
            checked_shape(item, tower.member, "uint8", tiles, tower.size, tower.size, 3)
        each, (rows, columns) = self.tokens_per_tile, (*(item.grid or ()), 0, 0)[:2]
        count = tiles * each
        if "scales" in settings:  # They are merged along the channels, at the size of the last.
            count = rows * columns * each
        elif "feature_tiles" in settings and tiles == 1:
            count = each + 1
        elif "feature_tiles" in settings:  # The model cuts the canvas's padding off again.
            side, size = math.isqrt(each), item.input_size or item.source_size
            if tiles != rows * columns + 1 or not size:
                raise Misshapen(f"has {tiles} tiles for a grid of {item.grid} and a size of {size}")
            most = settings["feature_tiles"] * side**2
            rows, columns = unpadded_features(size, (rows * side, columns * side), most)
            count = each + rows * (columns + 1)
        return count + int(settings.get("extra_tokens", 0))

    def preview(self, item: MediaItem, read: ReadTensor, settings: PartSettings) -> list[Panel]:
        if not (item.grid and all(item.grid)):
            return preview_frames(item, read)
        (rows, columns), count = item.grid, item.shape("pixels")[0]
        # An overview comes before a canvas, and the lower scales before the last.
        first = count - rows * columns if settings.keys() & {"canvases", "scales"} else 0
        grid = range(first, first + rows * columns)
        caption = f"{len(grid)} tiles" * (len(grid) > 1)
        whole = Panel((read("pixels", n) for n in grid), caption, (rows, columns))
        others = [n for n in range(count) if n not in grid]
        caption = "overview" if len(others) == 1 else "lower scale"
        small = (Panel([read("pixels", n)], caption, small=True) for n in others[:PREVIEW_FRAMES])
        return [whole, *small]

    def augmented(self, item: DeviceMedia, change: Callable[[Tensor], Tensor]) -> DeviceMedia:
        return change_pixels(item, ["pixels", *(tower.member for tower in self.towers)], change)

    def joined(self, key: str, pieces: list[Any]) -> Any:
        import torch

        in_a_row = self.form == "row" and key == self.values_key
        return torch.cat(pieces, 1) if in_a_row else super().joined(key, pieces)

    def by_prompt(self, values: Tensor, prompts: Sequence[Sequence[DeviceMedia]]) -> Tensor:
        """Beam search repeats the first axis, so each prompt's tiles get a row, filled with 0."""
        from torch.nn.utils.rnn import pad_sequence

        if self.form != "row":
            return values
        counts = [sum(len(item.tensors["pixels"]) for item in items) for items in prompts]
        return pad_sequence(list(values[0].split(counts)), batch_first=True)

    @property
    def groups_by_document(self) -> bool:
        return self.documents_key is not None

    def stands_alone(self, items: Sequence[MediaItem]) -> bool:
        return not (self.groups_by_document and [i.shape("pixels")[0] for i in items] == [1])

    def tiled_size(self, grid: Sequence[int]) -> tuple[int, int]:
        return grid[0] * self.size, grid[1] * self.size


def _stack(
    items: Sequence[DeviceMedia], member: str, rule: Normalisation, dtype: torch.dtype
) -> Tensor:
    stored = [item.tensors[member] for item in items]
    counts = [len(pixels) for pixels in stored]
    values = stored[0].new_empty((sum(counts), 3, *stored[0].shape[1:3]), dtype=dtype)
    for pixels, target in zip(stored, values.split(counts), strict=True):
        target.copy_(rule.apply(pixels.permute(0, 3, 1, 2), 1))
    return values


def _images_per_document(items: Sequence[DeviceMedia]) -> list[int]:
    counts: list[int] = []
    for tiled, run in groupby(items, lambda item: len(item.tensors["pixels"]) > 1):
        documents = [item.meta.block[0] for item in run]
        if tiled:
            counts += [1] * len(documents)
        elif len(documents) == 1:
            raise RunError(
                "a document has lost all but one of its images, which the model would take for "
                "an image in tiles; keep the images of a document together"
            )
        else:
            squares = [len(list(images)) for _, images in groupby(documents)]
            counts += [len(documents)] if 1 in squares else squares  # It only tells 1 from more.
    return counts


def unpadded_features(
    size: tuple[int, int], features: tuple[int, int], most: int
) -> tuple[int, int]:
    """The rows and columns of a canvas's features that the model keeps, about `most`."""
    rows, columns = features
    if size[1] / size[0] > columns / rows:
        rows -= (rows - int(round(size[0] * (columns / size[1]), 7))) // 2 * 2
    else:
        columns -= (columns - int(round(size[1] * (rows / size[0]), 7))) // 2 * 2
    excess = math.sqrt(rows * columns / most)
    return (int(rows // excess), int(columns // excess)) if excess > 1.1 else (rows, columns)
