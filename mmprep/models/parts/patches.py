"""Images and videos at their own aspect ratio, as a grid of patches with M-RoPE positions."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from mmprep.errors import BadSample, SettingsError
from mmprep.format.compact import Resize, Steps
from mmprep.format.layouts import Patches
from mmprep.media import faults
from mmprep.media.geometry import Size, patch_aligned_size, volume_aligned_size
from mmprep.media.resize import PILLOW_BICUBIC
from mmprep.media.source import name_of
from mmprep.media.video import VideoHeader
from mmprep.models.budgets import Budgets
from mmprep.models.parts.base import Context, EncodedMedia, MediaPart
from mmprep.models.parts.frames import Frames
from mmprep.models.parts.planned import ImagePart, StepsByTensor, VideoPart
from mmprep.sample import Video
from mmprep.settings import flag

MAX_ASPECT_RATIO = 200


@dataclass(frozen=True)
class _Patched(MediaPart):
    layout: Patches
    _: KW_ONLY
    min_pixels: int
    max_pixels: int
    resample: str
    total_pixels: int | None = None
    """Of the sample. The frames that are merged into one count once."""
    bounds: ClassVar[tuple[str, str]]

    @property
    def budgets(self) -> tuple[str, ...]:
        return (*self.bounds, "total_pixels")

    @property
    def _step(self) -> int:
        return self.layout.patch_size * self.layout.merge_size

    @property
    def pixels_per_token(self) -> int:
        return self._step**2

    def within(self, budgets: Budgets) -> Self:
        for name in (self.bounds[1], "total_pixels"):
            if (pixels := getattr(budgets, name)) and pixels < self._step**2:
                raise SettingsError(
                    f"{flag(name)} {pixels} is less than one token. It counts pixels, "
                    f"not the length of a side: give at least {self._step**2}"
                )
        least, most = budgets.bounds(*self.bounds, self.min_pixels, self.max_pixels)
        total = budgets.total_pixels or self.total_pixels
        return replace(self, min_pixels=least, max_pixels=most, total_pixels=total)

    def _shared(self, most: int, context: Context, frames: int = 1) -> int:
        """`most` pixels for each frame, or this item's share of the sample's."""
        if not self.total_pixels:
            return most
        groups = -(-frames // self.layout.temporal_patch_size)
        return max(1, min(most, self.total_pixels // (context.images + context.videos) // groups))

    def _planned(self, frames: int, steps: Steps, time_step: float, **facts: Any) -> EncodedMedia:
        patch, merge, size = self.layout.patch_size, self.layout.merge_size, _final_size(steps)
        times = -(-frames // self.layout.temporal_patch_size)
        rows, columns = size[0] // patch, size[1] // patch
        positions = np.indices((times, rows // merge, columns // merge), np.int64).reshape(3, -1)
        # The model floors in float32.
        positions[0] = positions[0].astype(np.float32) * np.float32(time_step)
        return EncodedMedia(
            self.placeholder.token,
            runs=[positions.shape[1]],
            tensors={},
            cost=times * rows * columns,
            facts={"grid": (times, rows, columns), **facts},
            positions=[positions],
            plan={"pixels": [steps]},
            shapes={"pixels": (frames, *size, 3)},
        )


def _final_size(steps: Steps) -> Size:
    assert isinstance(steps[-1], Resize)
    return steps[-1].size


def _require_aspect(size: Size, name: str) -> None:
    if max(size) / min(size) > MAX_ASPECT_RATIO:
        raise BadSample(
            "bad_media",
            f"{name} is {size[1]}x{size[0]}, and this model takes no aspect ratio above "
            f"{MAX_ASPECT_RATIO}; crop or pad it",
        )


@dataclass(frozen=True, kw_only=True)
class PatchedImage(_Patched, ImagePart):
    first_pass: tuple[int, int] | None = None
    """The bounds within which qwen-vl-utils resizes an image before the processor does."""
    bounds = ("min_pixels", "max_pixels")

    def plan(self, size: Size, name: str, context: Context) -> EncodedMedia:
        steps = self.steps(size, self._shared(self.max_pixels, context), name)
        return self._planned(1, steps, 1)

    def steps(self, size: Size, most: int, name: str) -> Steps:
        _require_aspect(size, name)
        steps: Steps = ()
        if self.first_pass:
            size = patch_aligned_size(size, self._step, *self.first_pass)
            steps = (Resize(size, PILLOW_BICUBIC),)
        size = patch_aligned_size(size, self._step, min(self.min_pixels, most), most)
        faults.require_storable(name, 1, *size)
        return (*steps, Resize(size, self.resample))


@dataclass(frozen=True, kw_only=True)
class PatchedVideo(_Patched, VideoPart):
    frames: Frames
    video_pixels: int | None = None
    """If set, frames shrink so that all temporal groups together stay near this many pixels."""
    tokens_per_second: float | None = None
    """If set, temporal positions follow the clock. Otherwise they count temporal groups."""
    lists_as: PatchedImage | None = None
    """If set, the frames of a list are sized as these images are, unless a budget says more."""
    bounds = ("video_min_pixels", "video_max_pixels")

    @property
    def budgets(self) -> tuple[str, ...]:
        return (*super().budgets, *self.frames.budgets)

    def within(self, budgets: Budgets) -> Self:
        images = self.lists_as and self.lists_as.within(budgets)
        if budgets.video_min_pixels or budgets.video_max_pixels:
            images = None
        return replace(super().within(budgets), frames=self.frames.within(budgets), lists_as=images)

    def plan(self, video: Video, header: VideoHeader, context: Context) -> EncodedMedia:
        count, timeline = len(header.indices), header.timeline
        (steps,) = self.steps(header.source_size, video, header, context)["pixels"]
        faults.require_storable(name_of(video), count, *_final_size(steps))
        sampled_fps = count / len(timeline) * timeline.fps
        seconds, rate = self.layout.temporal_patch_size / sampled_fps, self.tokens_per_second
        step = 1.0 if rate is None else float(np.float32(rate) * np.float32(seconds))
        return self._planned(count, steps, step, seconds_per_grid=seconds)

    def steps(
        self, size: Size, video: Video, header: VideoHeader, context: Context
    ) -> StepsByTensor:
        """Every frame ends at the size that the first is given."""
        name, count, first = name_of(video), len(header.indices), header.source_size
        if not (images := self.lists_as if video.frames and header.timeline.listed else None):
            _require_aspect(first, name)
            return {"pixels": [(Resize(self._size(first, count, context), self.resample),)]}
        most = self._shared(images.max_pixels, context, count)
        _require_aspect(fitted := _final_size(images.steps(first, most, name)), name)
        return {"pixels": [(*images.steps(size, most, name), Resize(fitted, self.resample))]}

    def _size(self, size: Size, frames: int, context: Context) -> Size:
        most = self.max_pixels
        if self.video_pixels:
            share = self.video_pixels * self.layout.temporal_patch_size // frames
            most = min(most, max(share, int(self.min_pixels * 1.05)))
        most = self._shared(most, context, frames)
        return patch_aligned_size(size, self._step, min(self.min_pixels, most), most)


@dataclass(frozen=True, kw_only=True)
class TimestampedVideo(PatchedVideo):
    """Each temporal group is a block of its own after its time, and bounds cover all frames."""

    volume: tuple[int, int]
    """The least and most pixels of all frames together. Budgets for one frame replace them."""
    frame_cap: int | None = None
    min_pixels: int = 0
    max_pixels: int = 0
    """0 until a budget is given."""

    def within(self, budgets: Budgets) -> Self:
        least = budgets.video_min_pixels or self.min_pixels
        most = budgets.video_max_pixels or self.max_pixels
        return replace(super().within(budgets), min_pixels=least, max_pixels=most)

    def _size(self, size: Size, frames: int, context: Context) -> Size:
        (least, most), padded = self.volume, frames + -frames % self.layout.temporal_patch_size
        if self.frame_cap:
            most = frames * max(min(self.frame_cap, most // frames), int(least * 1.05))
        least = self.min_pixels * padded or least
        if self.min_pixels or self.max_pixels:
            most = self.max_pixels * padded or max(most, least)
        if self.total_pixels:
            most = min(most, self._shared(most, context, frames) * padded)
        return volume_aligned_size(size, padded, self._step, min(least, most), most)

    def plan(self, video: Video, header: VideoHeader, context: Context) -> EncodedMedia:
        whole, group = super().plan(video, header, context), self.layout.temporal_patch_size
        times = [header.timeline.prompt_seconds(index) for index in header.indices]
        groups = [times[start : start + group] for start in range(0, len(times), group)]
        tokens = whole.runs[0] // len(groups)
        assert whole.positions
        return replace(
            whole,
            prompt="".join(
                f"<{(seconds[0] + seconds[-1]) / 2:.1f} seconds>{self.placeholder.text}"
                for seconds in groups
            ),
            runs=[tokens] * len(groups),
            positions=[whole.positions[0][:, :tokens]] * len(groups),
        )
