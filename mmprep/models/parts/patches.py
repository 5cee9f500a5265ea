"""Images and videos at their own aspect ratio, as a grid of patches with M-RoPE positions."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from mmprep.errors import BadSample, SettingsError
from mmprep.format.compact import Resize, Steps
from mmprep.format.layouts import Patches
from mmprep.media import faults
from mmprep.media.geometry import Size, patch_aligned_size, volume_aligned_size
from mmprep.media.image import read_turned
from mmprep.media.resize import PILLOW_BICUBIC, Pixels, canvas, size_of
from mmprep.media.source import name_of
from mmprep.media.video import Clip, stacked
from mmprep.models.budgets import Budgets
from mmprep.models.model import Context, EncodedMedia, MediaPart
from mmprep.models.parts.frames import Frames, frames_orientation, timing
from mmprep.sample import Media, Video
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

    def _encoded(self, pixels: Pixels, time_step: float, **facts: Any) -> EncodedMedia:
        patch, merge = self.layout.patch_size, self.layout.merge_size
        times = -(-len(pixels) // self.layout.temporal_patch_size)
        rows, columns = pixels.shape[1] // patch, pixels.shape[2] // patch
        positions = np.indices((times, rows // merge, columns // merge), np.int64).reshape(3, -1)
        # The model floors in float32.
        positions[0] = positions[0].astype(np.float32) * np.float32(time_step)
        return EncodedMedia(
            self.placeholder.token,
            runs=[positions.shape[1]],
            tensors={"pixels": pixels},
            cost=times * rows * columns,
            facts={"grid": (times, rows, columns), **facts},
            positions=[positions],
        )


def _require_aspect(size: Size, name: str) -> None:
    if max(size) / min(size) > MAX_ASPECT_RATIO:
        raise BadSample(
            "bad_media",
            f"{name} is {size[1]}x{size[0]}, and this model takes no aspect ratio above "
            f"{MAX_ASPECT_RATIO}; crop or pad it",
        )


@dataclass(frozen=True, kw_only=True)
class PatchedImage(_Patched):
    first_pass: tuple[int, int] | None = None
    """The bounds within which qwen-vl-utils resizes an image before the processor does."""
    bounds = ("min_pixels", "max_pixels")

    def encode(self, media: Media, context: Context) -> EncodedMedia:
        image, orientation = read_turned(media)
        steps = self.steps(size_of(image), self._shared(self.max_pixels, context), name_of(media))
        encoded = self._encoded(canvas(image, steps)[None], 1, source_size=size_of(image))
        return replace(encoded, plan={"pixels": [steps]}, orientation=orientation)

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
class PatchedVideo(_Patched):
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

    def encode(self, media: Media, context: Context) -> EncodedMedia:
        assert isinstance(media, Video)
        name, images = name_of(media), self.lists_as if media.frames else None

        def as_image(size: Size, count: int) -> Steps:
            if not images:
                return ()
            return images.steps(size, self._shared(images.max_pixels, context, count), name)

        def collect(frames: Iterator[Pixels], count: int) -> Pixels:
            def fit(size: Size, _: int) -> Size:
                _require_aspect(size, name)
                return size if images else self._size(size, count, context)

            frames = (canvas(frame, as_image(size_of(frame), count)) for frame in frames)
            return stacked(frames, count, fit, self.resample, name)

        clip = self.frames.read(media, context, collect)
        last = Resize(size_of(clip.pixels[0]), self.resample)
        steps = (*as_image(clip.source_size, len(clip.indices)), last)
        return replace(
            self._timed(clip),
            plan={"pixels": [steps]},
            repeatable=clip.repeatable,
            orientation=frames_orientation(media, context),
        )

    def _size(self, size: Size, frames: int, context: Context) -> Size:
        most = self.max_pixels
        if self.video_pixels:
            share = self.video_pixels * self.layout.temporal_patch_size // frames
            most = min(most, max(share, int(self.min_pixels * 1.05)))
        most = self._shared(most, context, frames)
        return patch_aligned_size(size, self._step, min(self.min_pixels, most), most)

    def _timed(self, clip: Clip[Pixels]) -> EncodedMedia:
        sampled_fps = len(clip.indices) / len(clip.timeline) * clip.timeline.fps
        seconds, rate = self.layout.temporal_patch_size / sampled_fps, self.tokens_per_second
        step = 1.0 if rate is None else float(np.float32(rate) * np.float32(seconds))
        return self._encoded(clip.pixels, step, seconds_per_grid=seconds, **timing(clip))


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

    def _timed(self, clip: Clip[Pixels]) -> EncodedMedia:
        whole, group = super()._timed(clip), self.layout.temporal_patch_size
        times = [clip.timeline.prompt_seconds(index) for index in clip.indices]
        groups = [times[start : start + group] for start in range(0, len(times), group)]
        tokens = whole.runs[0] // len(groups)
        assert whole.positions
        return replace(
            whole,
            prompt="".join(
                f"<{(own[0] + own[-1]) / 2:.1f} seconds>{self.placeholder.text}" for own in groups
            ),
            runs=[tokens] * len(groups),
            positions=[whole.positions[0][:, :tokens]] * len(groups),
        )
