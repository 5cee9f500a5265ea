"""Each sound as one run of log-mel frames, padded to the longest."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from mmprep.format.layouts.base import (
    Comparison,
    DeviceMedia,
    HeatMap,
    Layout,
    PartSettings,
    ReadTensor,
    checked_shape,
    from_host,
)
from mmprep.format.layouts.processed import padded_cat
from mmprep.format.meta import MediaItem

if TYPE_CHECKING:
    import torch
    from torch import Tensor


class MelFrames(Layout, frozen=True, tag="mel_frames"):
    """`mel` [bands, frames] becomes [sounds, bands, frames]. `window_frames` has the valid ones."""

    bands: int
    mask_key: str
    mask_dtype: str
    stride: int
    """The frames that become one token. A rest gives one more."""
    chunk: int | None = None
    """If set, the encoder takes so many frames at a time, and each such chunk has its own rest."""
    frames_first: bool = False
    """Whether the model takes [sounds, frames, bands]."""

    holds: ClassVar[Literal["pictures", "sound"]] = "sound"
    tolerance: ClassVar[float] = 4e-3
    """They are stored as float16, and natural logarithms pass 4."""

    def tokens(self, frames: int) -> int:
        """
        >>> MelFrames(0, "", 128, "", "bool", stride=8, chunk=100).tokens(209)
        28
        """
        chunks, rest = divmod(frames, self.chunk) if self.chunk else (0, frames)
        return chunks * -(-(self.chunk or 0) // self.stride) + -(-rest // self.stride)

    def expand(self, items: Sequence[DeviceMedia], dtype: torch.dtype) -> dict[str, Any]:
        import torch

        values = padded_cat([item.tensors["mel"][None].to(dtype) for item in items], 0, 0)
        valid = from_host([item.meta.window_frames for item in items], torch.int64, values.device)
        mask = torch.arange(values.shape[2], device=values.device) < valid
        return {
            self.values_key: values.mT.contiguous() if self.frames_first else values,
            self.mask_key: mask.to(getattr(torch, self.mask_dtype)),
        }

    def dummy(self, kind: str, device: torch.device) -> list[DeviceMedia]:
        import torch

        frames = 2 * self.stride
        mel = torch.zeros((self.bands, frames), dtype=torch.float16, device=device)
        return [DeviceMedia.dummy(kind, self.tokens(frames), {"mel": mel}, window_frames=[frames])]

    def feature_count(self, item: MediaItem, settings: PartSettings) -> int:
        stored = checked_shape(item, "mel", "float16", self.bands, None)[1]
        return self.tokens(min(stored, sum(item.window_frames or ())))

    def preview(self, item: MediaItem, read: ReadTensor, settings: PartSettings) -> list[HeatMap]:
        return [HeatMap(read("mel", None)[::-1], "log-mel spectrogram")]

    def comparisons(self, kind: str, config: Any, settings: PartSettings) -> Iterator[Comparison]:
        audio = getattr(config, "audio_config", None)
        yield "the number of mel bands", self.bands, getattr(audio, "num_mel_bins", None)
        if self.chunk and (half := getattr(audio, "n_window", None)):
            yield "the frames of a chunk of sound", self.chunk, 2 * half

    def augmented(self, item: DeviceMedia, change: Callable[[Tensor], Tensor]) -> DeviceMedia:
        return DeviceMedia(item.meta, {"mel": change(item.tensors["mel"].float())})
