"""Whatever tensors a checkpoint's own processor gives, with the rules that join them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from msgspec import Struct

from mmprep.errors import SettingsError
from mmprep.format.layouts.base import (
    PREVIEW_FRAMES,
    DeviceMedia,
    HeatMap,
    Layout,
    MediaRows,
    Misshapen,
    Panel,
    PartSettings,
    ReadTensor,
    evenly,
    from_host,
)
from mmprep.format.meta import MediaItem

if TYPE_CHECKING:
    import torch
    from torch import Tensor

ZEROS = "-zeros"
"""After a tensor's name: where its values are 0 whatever their bytes. It broadcasts."""
THUMBNAIL = "thumbnail"


class Levels(Struct, frozen=True):
    """The 256 values that each colour channel of a tensor can have."""

    tables: tuple[tuple[float, ...], ...]
    axis: int
    """Along this one, counted from the last, the channels take turns."""
    run: int = 1
    """How many entries of that axis each has in its turn."""

    def by_channel(self, values: Any) -> Any:
        """A view [any, 3, any] of a contiguous array or tensor."""
        return values.reshape(-1, 3, self.run * math.prod(values.shape[self.axis :][1:]))

    def values(self, codes: Tensor, dtype: torch.dtype) -> Tensor:
        tables, offsets = _on_device(self, codes.device, dtype)
        places = self.by_channel(codes).int().add_(offsets).flatten()
        return tables.index_select(0, places).view(codes.shape)


@cache
def _on_device(levels: Levels, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    import torch

    tables = from_host(levels.tables, torch.float32, device).flatten().to(dtype)
    return tables, from_host([[0], [256], [512]], torch.int32, device)


class Argument(Struct, frozen=True, omit_defaults=True):
    """One tensor that the model takes. An item stores its share under the same name."""

    dtype: str
    """Whole numbers are stored in the smallest type that holds them."""
    axis: int = 0
    """The items of a row follow each other along this one."""
    fill: float = 0
    """What pads the other axes to the largest item."""
    by_row: bool = False
    """Whether a batch has each row's items apart, along a first axis."""
    levels: Levels | None = None
    """If set, an item stores uint8 places in these tables, unless it has other values."""
    as_list: bool = False
    """Whether the model takes it as a Python list."""

    def restored(self, item: DeviceMedia, name: str, dtype: torch.dtype) -> Tensor:
        import torch

        stored, original = item.tensors[name], getattr(torch, self.dtype)
        if not (self.levels and stored.dtype == torch.uint8):
            # The few floats that are no features, such as times, keep their precision.
            return stored.to(dtype if original.is_floating_point and stored.ndim > 1 else original)
        values, zeros = self.levels.values(stored, dtype), item.tensors.get(name + ZEROS)
        return values if zeros is None else values.masked_fill_(zeros, 0)


def padded_cat(pieces: Sequence[Tensor], axis: int, fill: float) -> Tensor:
    """
    >>> import torch
    >>> padded_cat([torch.tensor([[1]]), torch.tensor([[2, 3]])], 0, -1).tolist()
    [[1, -1], [2, 3]]
    """
    import torch

    if len(pieces) == 1:
        return pieces[0]
    shape = [max(sizes) for sizes in zip(*(piece.shape for piece in pieces), strict=True)]

    def padded(piece: Tensor) -> Tensor:
        lacking = [0 if n == axis else size - piece.shape[n] for n, size in enumerate(shape)]
        sides = [side for size in reversed(lacking) for side in (0, size)]
        return torch.nn.functional.pad(piece, sides, value=fill) if any(lacking) else piece

    return torch.cat([padded(piece) for piece in pieces], axis)


class RunLengths(Struct, frozen=True, array_like=True):
    """A tensor with few changes of value."""

    dtype: str
    shape: tuple[int, ...]
    values: tuple[float, ...]
    counts: tuple[int, ...]

    def array(self) -> Any:
        import numpy as np

        return np.array(self.values).astype(self.dtype).repeat(self.counts).reshape(self.shape)


class Processed(Layout, frozen=True, tag="processed"):
    """For images and videos. An item's `cost` is its number of placeholders."""

    arguments: dict[str, Argument]
    dummy_tensors: dict[str, RunLengths]
    dummy_block: dict[str, RunLengths]
    """The dummy's ids, markers included, and its other per-token arrays."""
    frames: int | None = None
    """Set if the model takes a batch's videos as one array, so that all have so many."""

    fills_every_placeholder: ClassVar[bool] = True

    def expand(self, items: Sequence[DeviceMedia], dtype: torch.dtype) -> dict[str, Any]:
        result = {}
        for name, argument in self.arguments.items():
            # Some come only with certain items, such as the crops of a large image.
            if pieces := [argument.restored(i, name, dtype) for i in items if name in i.tensors]:
                values = self.joined(name, pieces)
                result[name] = values.tolist() if argument.as_list else values
        return result

    def joined(self, key: str, pieces: list[Any]) -> Any:
        if isinstance(pieces[0], list):
            return [entry for piece in pieces for entry in piece]
        return padded_cat(pieces, self.arguments[key].axis, self.arguments[key].fill)

    def expand_rows(self, rows: MediaRows, width: int, dtype: torch.dtype) -> dict[str, Any] | None:
        if not any(argument.by_row for argument in self.arguments.values()):
            return None
        each, result = [self.expand(items, dtype) for items in rows], {}
        for name, argument in self.arguments.items():
            pieces = [row[name] for row in each if name in row]
            if pieces and argument.by_row:
                nothing = pieces[0].narrow(argument.axis, 0, 0)
                stacked = [row.get(name, nothing) for row in each]
                result[name] = padded_cat(stacked, 0, argument.fill)
            elif pieces:
                result[name] = self.joined(name, pieces)
        return result

    def dummy(self, kind: str, device: torch.device) -> list[DeviceMedia]:
        import torch

        tensors = {
            name: torch.from_numpy(runs.array()).to(device)
            for name, runs in self.dummy_tensors.items()
        }
        tokens = self.dummy_tokens().get("input_ids", []).count(self.token_id)
        return [DeviceMedia.dummy(kind, tokens, tensors)]

    def dummy_tokens(self) -> dict[str, list[int]]:
        return {name: runs.array().tolist() for name, runs in self.dummy_block.items()}

    def feature_count(self, item: MediaItem, settings: PartSettings) -> int:
        tensors = item.tensor_types()
        if self.values_key not in tensors:
            raise Misshapen(f"has no tensor {self.values_key}")
        for name, (_, shape) in tensors.items():
            least = self.dummy_tensors.get(name)
            if name != THUMBNAIL and name.removesuffix(ZEROS) not in self.arguments:
                raise Misshapen(f"has a tensor {name}, which the model does not take")
            if least and len(shape) != len(least.shape):
                raise Misshapen(f"has {name} of {list(shape)}, not of {len(least.shape)} axes")
        return item.cost

    def planes(self, tensors: dict[str, tuple[str, tuple[int, ...]]]) -> Iterator[str]:
        """The names of those that are stored as pictures [..., 3, H, W]."""
        for name, argument in self.arguments.items():
            dtype, shape = tensors.get(name, ("", ()))
            planar = argument.levels and argument.levels.axis == -3 and dtype.endswith("uint8")
            if planar and shape[-3] == 3:
                yield name

    def preview(
        self, item: MediaItem, read: ReadTensor, settings: PartSettings
    ) -> Sequence[Panel | HeatMap]:
        if THUMBNAIL in item.members:
            return [Panel([read(THUMBNAIL, None)], "the source, reduced", small=True)]
        panels = []
        for name in self.planes(item.tensor_types()):
            tiles = read(name, None).reshape(-1, *item.shape(name)[-3:]).transpose(0, 2, 3, 1)
            shown = evenly(len(tiles), PREVIEW_FRAMES)
            panels += [Panel([tiles[n]], small=len(tiles) > 1) for n in shown]
        return panels

    def augmented(self, item: DeviceMedia, change: Callable[[Tensor], Tensor]) -> DeviceMedia:
        tensors = dict(item.tensors)
        names = list(self.planes({n: (str(t.dtype), tuple(t.shape)) for n, t in tensors.items()}))
        if self.values_key not in names:
            raise SettingsError(
                f"the processor's {self.values_key} are no whole pictures; remove media_transform"
            )
        for name in names:
            pictures = tensors[name].reshape(-1, *tensors[name].shape[-3:]).clone()
            tensors[name] = change(pictures).reshape(tensors[name].shape).contiguous()
        return DeviceMedia(item.meta, tensors)


class ProcessedSound(Processed, frozen=True, tag="processed_sound"):
    holds: ClassVar[Literal["pictures", "sound"]] = "sound"

    def preview(self, item: MediaItem, read: ReadTensor, settings: PartSettings) -> list[HeatMap]:
        values = read(self.values_key, None)
        if values.ndim != 3 or 1 in values.shape[1:]:  # A waveform, say.
            return []
        first = values[0].astype("float32")
        return [HeatMap((first.T if first.shape[0] > first.shape[1] else first)[::-1], "features")]
