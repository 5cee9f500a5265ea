"""What every layout can do, and what they share.

Every command reads manifests, and most need neither torch nor NumPy. So the layouts import those
only within the methods that use them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from msgspec import Struct

from mmprep.errors import SettingsError
from mmprep.format.meta import DECODED, MediaItem

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray
    from torch import Tensor

PartSettings = Mapping[str, Any]
"""What the manifest says of the part that encoded an item: its entry of `ModelInfo.processor`."""
Comparison = tuple[str, Any, Any]
"""What is compared, its value in the shards, and that in the model or None."""
ReadTensor = Callable[[str, int | None], "NDArray[Any]"]
"""Gives an item's tensor by its name: one entry of its first axis, or with None all of it."""

PREVIEW_FRAMES = 8
NO_PLACEHOLDER = -1
"""The `token_id` of media that reaches the model apart from the text."""


class Misshapen(Exception):
    """An item's tensors do not fit its layout. The message continues "media 3 ..."."""


@dataclass(frozen=True)
class DeviceMedia:
    """One stored item, with its tensors on the training device."""

    meta: MediaItem
    tensors: dict[str, Tensor]

    @classmethod
    def dummy(
        cls, kind: str, tokens: int, tensors: dict[str, Tensor], cost: int = 1, **facts: Any
    ) -> DeviceMedia:
        """`facts` are further fields of `MediaItem`."""
        span = 0, 0, tokens
        return cls(MediaItem(kind, DECODED, "", [span], span, cost, {}, **facts), tensors)


MediaRows = Sequence[Sequence[DeviceMedia]]
"""The items of each row of a padded batch. Their `block` counts from the start of that row."""


class Panel(NamedTuple):
    """A picture on the page of `inspect --html`."""

    tiles: Iterable[NDArray[Any]]
    """uint8 [H, W, 3], or [H, W, 1], row by row."""
    caption: str = ""
    grid: tuple[int, int] = (1, 1)
    small: bool = False


class HeatMap(NamedTuple):
    """Values [rows, columns] on that page, with time across."""

    values: NDArray[Any]
    caption: str = ""
    boundaries: Sequence[float] = ()
    """Where lines part it, as shares of its width."""


class Layout(Struct, frozen=True, tag_field="layout"):
    """A subclass has a `tag`, and at least `expand`, `dummy` and `feature_count`.

    Its fields are saved in the manifest, so that a reader needs no checkpoint.
    """

    token_id: int
    """The placeholder whose embeddings the model replaces with this kind's features.

    A negative one is a sentinel: it is in no vocabulary, and the trainer must not look it up.
    """
    values_key: str
    """Fields named `*_key` are arguments of the transformers model's `forward`."""

    holds: ClassVar[Literal["pictures", "sound"]] = "pictures"
    tolerance: ClassVar[float] = 1e-5
    """How far its values may be from the processor's."""
    fills_every_placeholder: ClassVar[bool] = False
    """Whether the model takes each `token_id` of a batch for this kind's, as transformers' do."""

    @classmethod
    def tag(cls) -> str:
        return str(cls.__struct_config__.tag)

    def expand(self, items: Sequence[DeviceMedia], dtype: torch.dtype) -> dict[str, Any]:
        """The `forward` arguments for one or more items of one kind, in token order."""
        raise NotImplementedError

    def dummy(self, kind: str, device: torch.device) -> list[DeviceMedia]:
        """The least media, for a rank that must call the encoder and has nothing for it."""
        raise NotImplementedError

    def feature_count(self, item: MediaItem, settings: PartSettings) -> int:
        """For `verify`: the rows of features that the model makes of it. May raise `Misshapen`."""
        raise NotImplementedError

    def preview(
        self, item: MediaItem, read: ReadTensor, settings: PartSettings
    ) -> Sequence[Panel | HeatMap]:
        """What the model will see. Boxes and points are drawn on the first."""
        return preview_frames(item, read)

    def comparisons(self, kind: str, config: Any, settings: PartSettings) -> Iterator[Comparison]:
        """For `PackedDataset.check`: what must equal a value of the model's config."""
        return iter(())

    def augmented(self, item: DeviceMedia, change: Callable[[Tensor], Tensor]) -> DeviceMedia:
        """With a user's `media_transform` applied."""
        return change_pixels(item, ["pixels"], change)

    def joined(self, key: str, pieces: list[Any]) -> Any:
        """One argument from the results of several calls of `expand`, for kinds that share it."""
        import torch

        if isinstance(pieces[0], list):
            return [tensor for piece in pieces for tensor in piece]
        return torch.cat(pieces)

    def by_prompt(self, values: Tensor, prompts: Sequence[Sequence[DeviceMedia]]) -> Tensor:
        """The tensor of `values_key` for a batch of several rows, given each row's items."""
        return values

    def expand_rows(self, rows: MediaRows, width: int, dtype: torch.dtype) -> dict[str, Any] | None:
        """In place of `expand` for a padded batch, if the model takes each row's items apart."""
        return None

    def dummy_tokens(self) -> dict[str, list[int]]:
        """The dummy's `input_ids` and other per-token arrays, if placeholders alone do not do."""
        return {}

    def conflict(self, documents: Sequence[Sequence[MediaItem]]) -> str | None:
        """What the model cannot take in one batch, given each document's items of all kinds."""
        return None

    def prompt_conflict(self, items: Sequence[MediaItem]) -> str | None:
        """Likewise for `generate`, given all of a batch's items of this kind."""
        return None

    @property
    def groups_by_document(self) -> bool:
        """Whether a document's items must reach the encoder in one call."""
        return False

    def stands_alone(self, items: Sequence[MediaItem]) -> bool:
        """Whether these, the only items left of a document's, still mean the same to the model."""
        return True

    def merged_grid(self, item: MediaItem) -> tuple[int, int] | None:
        """The rows and columns of each frame's tokens, if M-RoPE positions follow those."""
        return None

    def tiled_size(self, grid: Sequence[int]) -> tuple[int, int] | None:
        """The pixels that an item's `grid` covers, if it counts tiles."""
        return None


class Normalisation(Struct, frozen=True):
    """A pixel becomes (value * scale - mean) / std, per channel."""

    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def apply(self, pixels: Tensor, channel_axis: int) -> Tensor:
        """In float32 whatever the final type, so that the result is rounded only once."""
        import torch

        shape = [3] + [1] * (pixels.ndim - channel_axis - 1)
        mean, std = _shift_and_spread(self, pixels.device)
        values = pixels.to(torch.float32, memory_format=torch.contiguous_format)
        return values.sub_(mean.view(shape)).div_(std.view(shape))


@cache
def _shift_and_spread(rule: Normalisation, device: torch.device) -> tuple[Tensor, Tensor]:
    import torch

    mean, std = from_host([rule.mean, rule.std], torch.float32, device) * (1 / rule.scale)
    return mean, std


def upload(values: Tensor, device: torch.device) -> Tensor:
    """Without waiting: CUDA copies in the background only from pinned memory."""
    if device.type == "cuda" and not values.is_pinned():
        values = values.pin_memory()
    return values.to(device, non_blocking=True)


def from_host(values: object, dtype: torch.dtype, device: torch.device) -> Tensor:
    import torch

    return upload(torch.tensor(values, dtype=dtype, device="cpu"), device)


def white_square(side: int, device: torch.device) -> Tensor:
    """Not black, since a model may take a tile that is zero after normalising for padding."""
    import torch

    return torch.full((1, side, side, 3), 255, dtype=torch.uint8, device=device)


def change_pixels(
    item: DeviceMedia, names: Iterable[str], change: Callable[[Tensor], Tensor]
) -> DeviceMedia:
    tensors = dict(item.tensors)
    for name in names:
        if name not in tensors:
            raise SettingsError(f"the {item.meta.kind} has no {name}; remove media_transform")
        # A copy, since on the CPU this is the pack's own memory.
        pixels = tensors[name].permute(0, 3, 1, 2).clone()
        tensors[name] = change(pixels).permute(0, 2, 3, 1).contiguous()
    return DeviceMedia(item.meta, tensors)


def checked_shape(item: MediaItem, name: str, dtype: str, *sizes: int | None) -> tuple[int, ...]:
    """The shape of a tensor that must have this type and these sizes. None stands for any."""
    if name not in (tensors := item.tensor_types()):
        raise Misshapen(f"has no tensor {name}")
    stored, shape = tensors[name]
    fits = len(shape) == len(sizes) and all(
        size in (None, found) for size, found in zip(sizes, shape, strict=True)
    )
    if not fits or stored != dtype:
        wanted = ", ".join("any" if size is None else str(size) for size in sizes)
        raise Misshapen(
            f"has {name} of {stored} {list(shape)}, but the model takes {dtype} [{wanted}]"
        )
    return shape


def config_side(config: Any, name: str) -> int | None:
    """A size that a config states as one number or as a pair."""
    value = getattr(config, name, None)
    return int(value[0]) if isinstance(value, list | tuple) else value


def preview_frames(item: MediaItem, read: ReadTensor) -> list[Panel]:
    """The only picture in `pixels`, or a few of its frames."""
    dtype, shape = item.tensor_types().get("pixels", ("", ()))
    if dtype != "uint8" or shape[3:] not in ((1,), (3,)):
        return []
    if shape[0] == 1:
        return [Panel([read("pixels", 0)])]
    times = item.timestamps or []
    return [
        Panel([read("pixels", n)], f"{times[n]:.2f} s" if n < len(times) else "", small=True)
        for n in evenly(shape[0], PREVIEW_FRAMES)
    ]


def evenly(count: int, most: int) -> list[int]:
    """
    >>> evenly(10, 4), evenly(2, 4)
    ([0, 3, 6, 9], [0, 1])
    """
    import numpy as np

    return list(np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist())
