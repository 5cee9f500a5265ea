"""Sound as windows of log-mel frames."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from mmprep.format.compact import MelRecipe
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
from mmprep.format.meta import MediaItem

if TYPE_CHECKING:
    import torch
    from torch import Tensor


class MelWindows(Layout, frozen=True, tag="mel_windows"):
    """`mel` [bands, stored frames of each window in turn] becomes [windows, bands, frames]."""

    bands: int
    window_frames: int
    mask_key: str
    embedding_mask_key: str | None = None
    """[windows, frames / 4]: ones where the encoder's output stands for sound."""

    holds: ClassVar[Literal["pictures", "sound"]] = "sound"
    tolerance: ClassVar[float] = 2e-3
    """They are stored as float16."""

    def stored_frames(self, valid: int) -> int:
        return stored_frames(valid, self.window_frames)

    def expand(self, items: Sequence[DeviceMedia], dtype: torch.dtype) -> dict[str, Any]:
        import torch

        valid: list[int] = []
        windows: list[Tensor] = []
        for item in items:
            frames = item.meta.window_frames or []
            valid += frames
            windows += item.tensors["mel"].split([self.stored_frames(n) for n in frames], dim=1)
        values = windows[0].new_empty((len(windows), self.bands, self.window_frames), dtype=dtype)
        for window, target in zip(windows, values, strict=True):
            target[:, : window.shape[1]] = window
            target[:, window.shape[1] :] = window[:, -1:]
        lengths = from_host(valid, torch.int32, values.device)
        places = torch.arange(self.window_frames, device=values.device)
        result = {self.values_key: values, self.mask_key: (places < lengths[:, None]).int()}
        if self.embedding_mask_key:
            outputs = places[: self.window_frames // 4]
            result[self.embedding_mask_key] = (outputs < (lengths[:, None] + 1) // 4).int()
        return result

    def dummy(self, kind: str, device: torch.device) -> list[DeviceMedia]:
        import torch

        # Two tokens, since a model may take a lone placeholder for one that it has yet to expand.
        mel = torch.zeros((self.bands, self.stored_frames(8)), dtype=torch.float16, device=device)
        return [DeviceMedia.dummy(kind, 2, {"mel": mel}, window_frames=[8])]

    def feature_count(self, item: MediaItem, settings: PartSettings) -> int:
        valid, step = item.window_frames or [], int(settings.get("token_step", 1))
        if not isinstance(item.recipe, MelRecipe):
            checked_shape(item, "mel", "float16", self.bands, sum(map(self.stored_frames, valid)))
        return sum(step * round((frames + 1) // 4 / step) for frames in valid)

    def preview(self, item: MediaItem, read: ReadTensor, settings: PartSettings) -> list[HeatMap]:
        import numpy as np

        mel = read("mel", None)
        valid = item.window_frames or [mel.shape[1]]
        windows = np.split(mel, np.cumsum([self.stored_frames(n) for n in valid]), axis=1)
        levels = np.hstack([window[::-1, :n] for window, n in zip(windows, valid, strict=False)])
        boundaries = (np.cumsum(valid[:-1]) / sum(valid)).tolist()
        return [HeatMap(levels, f"log-mel spectrogram, {len(valid)} window(s)", boundaries)]

    def comparisons(self, kind: str, config: Any, settings: PartSettings) -> Iterator[Comparison]:
        if kind == "audio":
            audio = getattr(config, "audio_config", None)
            yield "the number of mel bands", self.bands, getattr(audio, "num_mel_bins", None)
            positions = getattr(audio, "max_source_positions", None)
            if positions and not hasattr(audio, "n_window"):  # With that, it divides them itself.
                yield "a window's number of frames", self.window_frames, 2 * positions

    def augmented(self, item: DeviceMedia, change: Callable[[Tensor], Tensor]) -> DeviceMedia:
        import torch

        # Without the frames after the sound, since the last of them becomes all the padding.
        valid = [torch.arange(self.stored_frames(n)) < n for n in item.meta.window_frames or ()]
        mel = item.tensors["mel"].float()
        columns = torch.cat(valid).nonzero().flatten().to(mel.device)
        mel = mel.index_copy(1, columns, change(mel[:, columns]).float())
        return DeviceMedia(item.meta, item.tensors | {"mel": mel})


def stored_frames(valid: int, window_frames: int) -> int:
    """Two more frames can still overlap the sound. The third is the padding's constant."""
    return min(valid + 3, window_frames)
