"""The least media of each layout, for a rank that must call an encoder and has nothing for it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mmprep.format.layouts import Layout, MelWindows, Patches, Tiles
from mmprep.format.meta import DECODED, MediaItem
from mmprep.stream.expand import DeviceMedia


def _item(
    kind: str, tokens: int, tensors: dict[str, Tensor], cost: int = 1, **facts: Any
) -> DeviceMedia:
    span = 0, 0, tokens
    return DeviceMedia(MediaItem(kind, DECODED, "", [span], span, cost, {}, **facts), tensors)


def _square(side: int, device: torch.device) -> Tensor:
    # White, since Idefics3 discards a tile that is zero after normalising, as black can be.
    return torch.full((1, side, side, 3), 255, dtype=torch.uint8, device=device)


def _tile(kind: str, layout: Tiles, device: torch.device) -> list[DeviceMedia]:
    sides = {"pixels": layout.size} | {tower.member: tower.size for tower in layout.towers}
    tensors = {name: _square(side, device) for name, side in sides.items()}
    tensors |= {name: torch.empty(0, device=device) for name in layout.listed}
    # LLaVA-OneVision ends each item with a newline, and takes a lone image to be in tiles.
    newline = layout.form == "videos" or layout.documents_key is not None
    return [_item(kind, layout.tokens_per_tile + newline, tensors)] * (
        1 + bool(layout.documents_key)
    )


def _patch_block(kind: str, layout: Patches, device: torch.device) -> list[DeviceMedia]:
    side = layout.merge_size
    tensors = {"pixels": _square(side * layout.patch_size, device)}
    return [_item(kind, 1, tensors, side * side, grid=(1, side, side), seconds_per_grid=1.0)]


def _silence(kind: str, layout: MelWindows, device: torch.device) -> list[DeviceMedia]:
    # Two tokens, since Qwen2-Audio takes a lone placeholder for one that it has yet to expand.
    mel = torch.zeros((layout.bands, layout.stored_frames(8)), dtype=torch.float16, device=device)
    return [_item(kind, 2, {"mel": mel}, window_frames=[8])]


_DUMMIES: dict[type, Callable[[str, Any, torch.device], list[DeviceMedia]]] = {
    Tiles: _tile,
    Patches: _patch_block,
    MelWindows: _silence,
}


def dummies(kind: str, layout: Layout, device: torch.device) -> list[DeviceMedia]:
    return _DUMMIES[type(layout)](kind, layout, device)
