"""Stored media becomes the tensors of the model's own processor, on the device it lies on."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from mmprep.errors import RunError
from mmprep.format.layouts import Layout, MelWindows, Normalisation, Patches, Tiles
from mmprep.format.meta import MediaItem
from mmprep.stream.pack import upload


@dataclass(frozen=True)
class DeviceMedia:
    meta: MediaItem
    tensors: dict[str, Tensor]


def from_host(values: object, dtype: torch.dtype, device: torch.device) -> Tensor:
    return upload(torch.tensor(values, dtype=dtype, device="cpu"), device)


@cache
def _shift_and_spread(rule: Normalisation, device: torch.device) -> tuple[Tensor, Tensor]:
    mean, std = from_host([rule.mean, rule.std], torch.float32, device) * (1 / rule.scale)
    return mean, std


def _normalise(pixels: Tensor, rule: Normalisation, channel_axis: int) -> Tensor:
    """In float32 whatever the final type, so that the result is rounded only once."""
    shape = [3] + [1] * (pixels.ndim - channel_axis - 1)
    mean, std = _shift_and_spread(rule, pixels.device)
    values = pixels.to(torch.float32, memory_format=torch.contiguous_format)
    return values.sub_(mean.view(shape)).div_(std.view(shape))


def _stack(
    items: Sequence[DeviceMedia], member: str, rule: Normalisation, dtype: torch.dtype
) -> Tensor:
    stored = [item.tensors[member] for item in items]
    counts = [len(pixels) for pixels in stored]
    values = stored[0].new_empty((sum(counts), 3, *stored[0].shape[1:3]), dtype=dtype)
    for pixels, target in zip(stored, values.split(counts), strict=True):
        target.copy_(_normalise(pixels.permute(0, 3, 1, 2), rule, 1))
    return values


def _images_per_document(items: Sequence[DeviceMedia]) -> list[int]:
    """LLaVA-OneVision reads a 1 as an image in tiles, and more as that many single squares."""
    counts = []
    for tiled, run in groupby(items, lambda item: len(item.tensors["pixels"]) > 1):
        documents = [item.meta.block[0] for item in run]
        own = [1] * len(documents) if tiled else [len(list(d)) for _, d in groupby(documents)]
        if not tiled and 1 in own:
            own = [len(documents)]  # The model only tells 1 from more.
        if not tiled and own == [1]:
            raise RunError(
                "a document has lost all but one of its images, which LLaVA-OneVision would "
                "take for an image in tiles; keep the images of a document together"
            )
        counts += own
    return counts


def _tiles(layout: Tiles, items: Sequence[DeviceMedia], dtype: torch.dtype) -> dict[str, Any]:
    values = _stack(items, "pixels", layout.normalisation, dtype)
    first_axes = {"row": (1, -1), "flat": (-1,), "videos": (len(items), -1)}[layout.form]
    result: dict[str, Any] = {layout.values_key: values.unflatten(0, first_axes)}
    for tower in layout.towers:
        result[tower.values_key] = _stack(items, tower.member, tower.normalisation, dtype)
    for name in layout.listed:
        result[name] = [item.tensors[name] for item in items]

    def add(key: str, numbers: object) -> None:
        result[key] = from_host(numbers, torch.int64, values.device)

    if layout.sizes_key:
        sizes = [item.meta.input_size or item.meta.source_size for item in items]
        add(layout.sizes_key, [size or (layout.size, layout.size) for size in sizes])
    if layout.counts_key:
        add(layout.counts_key, [len(item.tensors["pixels"]) for item in items])
    if layout.grids_key:
        add(layout.grids_key, [item.meta.grid or (0, 0) for item in items])
    if layout.flags_key:
        add(layout.flags_key, [1] * len(values))
    if layout.documents_key:
        add(layout.documents_key, _images_per_document(items))
    return result


def _patches(
    layout: Patches, items: Sequence[DeviceMedia], dtype: torch.dtype
) -> dict[str, Tensor]:
    side, merge, group = layout.patch_size, layout.merge_size, layout.temporal_patch_size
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
        patches = _normalise(blocks.permute(0, 2, 5, 3, 6, 8, 1, 4, 7), layout.normalisation, 5)
        target.copy_(patches.view(-1, 3, depth, side, side))
    result = {
        layout.values_key: values.flatten(1),
        layout.grid_key: from_host([item.meta.grid for item in items], torch.int64, device),
    }
    if layout.seconds_key:
        seconds = [item.meta.seconds_per_grid for item in items]
        result[layout.seconds_key] = from_host(seconds, torch.float32, device)
    return result


def _mel_windows(
    layout: MelWindows, items: Sequence[DeviceMedia], dtype: torch.dtype
) -> dict[str, Tensor]:
    valid: list[int] = []
    windows: list[Tensor] = []
    for item in items:
        frames = item.meta.window_frames or []
        valid += frames
        windows += item.tensors["mel"].split([layout.stored_frames(n) for n in frames], dim=1)
    values = windows[0].new_empty((len(windows), layout.bands, layout.window_frames), dtype=dtype)
    for window, target in zip(windows, values, strict=True):
        target[:, : window.shape[1]] = window
        target[:, window.shape[1] :] = window[:, -1:]
    lengths = from_host(valid, torch.int32, values.device)
    places = torch.arange(layout.window_frames, device=values.device)
    result = {layout.values_key: values, layout.mask_key: (places < lengths[:, None]).int()}
    if layout.embedding_mask_key:
        outputs = places[: layout.window_frames // 4]
        result[layout.embedding_mask_key] = (outputs < (lengths[:, None] + 1) // 4).int()
    return result


_EXPANDERS: dict[type, Callable[[Any, Sequence[DeviceMedia], torch.dtype], dict[str, Tensor]]] = {
    Tiles: _tiles,
    Patches: _patches,
    MelWindows: _mel_windows,
}


def expand(layout: Layout, items: Sequence[DeviceMedia], dtype: torch.dtype) -> dict[str, Tensor]:
    """The `forward` arguments for one or more items of one kind, in token order."""
    return _EXPANDERS[type(layout)](layout, items, dtype)


def expand_all(
    layouts: Mapping[str, Layout], items: Sequence[DeviceMedia], dtype: torch.dtype
) -> dict[str, Tensor]:
    """Like `expand`, for items of any kinds. Images and frames may share one tensor."""
    by_key, result = defaultdict(list), {}
    for item in items:
        by_key[layouts[item.meta.kind].values_key].append(item)
    for sharing in by_key.values():
        runs = [(layouts[kind], list(run)) for kind, run in groupby(sharing, lambda i: i.meta.kind)]
        pieces = [expand(layout, run, dtype) for layout, run in runs]
        first = runs[0][0]
        for key in pieces[0]:
            in_a_row = isinstance(first, Tiles) and first.form == "row" and key == first.values_key
            result[key] = _joined([piece[key] for piece in pieces], axis=int(in_a_row))
    return result


def _joined(pieces: list[Any], axis: int) -> Any:
    if isinstance(pieces[0], list):
        return [tensor for piece in pieces for tensor in piece]
    return torch.cat(pieces, axis) if len(pieces) > 1 else pieces[0]
