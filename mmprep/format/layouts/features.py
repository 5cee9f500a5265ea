"""What a frozen encoder and its projector made of an item: a row for each placeholder."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from msgspec import Struct

from mmprep.errors import SettingsError
from mmprep.format.layouts.base import (
    Comparison,
    DeviceMedia,
    HeatMap,
    Layout,
    PartSettings,
    ReadTensor,
    checked_shape,
)
from mmprep.format.meta import MediaItem

if TYPE_CHECKING:
    import torch

FEATURES = "features"
"""The member: [placeholders, levels, width]. Levels after the first are DeepStack's."""


class Nesting(Struct, frozen=True):
    """How a model wants rows of features."""

    listed: bool
    axes: int


class Features(Layout, frozen=True, tag="features"):
    argument: Literal["image", "video", "audio"]
    """Its key in `mm_encoder_outputs`. Models take sound's features only as embeddings."""
    width: int
    dtype: str
    """bfloat16 is stored as int16, since NumPy has no such type."""
    nestings: tuple[Nesting, ...]
    """Of each level."""
    weights: tuple[str, ...]
    """Digests of the encoders' weights, as bfloat16 and as float16."""
    grouped: bool = False
    """Whether an item's features depend on the others of its document."""

    fills_every_placeholder: ClassVar[bool] = True

    @property
    def stored_dtype(self) -> str:
        return "int16" if self.dtype == "bfloat16" else self.dtype

    def expand(self, items: Sequence[DeviceMedia], dtype: torch.dtype) -> dict[str, Any]:
        import torch

        rows = torch.cat([item.tensors[FEATURES] for item in items])
        return {self.values_key: rows.view(getattr(torch, self.dtype)).to(dtype)}

    def dummy(self, kind: str, device: torch.device) -> list[DeviceMedia]:
        import torch

        shape, dtype = (1, len(self.nestings), self.width), getattr(torch, self.stored_dtype)
        return [
            DeviceMedia.dummy(kind, 1, {FEATURES: torch.zeros(shape, dtype=dtype, device=device)})
        ]

    def feature_count(self, item: MediaItem, settings: PartSettings) -> int:
        shape = None, len(self.nestings), self.width
        return checked_shape(item, FEATURES, self.stored_dtype, *shape)[0]

    def preview(self, item: MediaItem, read: ReadTensor, settings: PartSettings) -> list[HeatMap]:
        import numpy as np

        values = read(FEATURES, None)[:, 0, :128]
        if self.dtype == "bfloat16":
            values = (values.astype(np.int32) << 16).view(np.float32)
        return [HeatMap(values.T.astype(np.float32), "The first features of each placeholder")]

    def comparisons(self, kind: str, config: Any, settings: PartSettings) -> Iterator[Comparison]:
        decoder = getattr(config, "text_config", config)
        yield f"the width of {kind} features", self.width, getattr(decoder, "hidden_size", None)

    def augmented(self, item: DeviceMedia, change: Any) -> DeviceMedia:
        raise SettingsError(NO_TRANSFORM)

    def prompt_conflict(self, items: Sequence[MediaItem]) -> str | None:
        return "precomputed features" if items else None

    def stands_alone(self, items: Sequence[MediaItem]) -> bool:
        return not (self.grouped and items)


NO_TRANSFORM = (
    "these shards hold the encoders' features, and no pixels or sound for a media_transform; "
    "remove it, or pack the samples that `mmprep precompute` was given"
)
