"""A target, and the source, mask and references that go with it, on one canvas."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Self

import numpy as np
import torch

from mmprep.errors import BadSample, SettingsError
from mmprep.format.compact import Centre, Resize, Steps
from mmprep.format.generation import MASK, TARGET
from mmprep.media import faults
from mmprep.media.geometry import Size
from mmprep.media.image import read_image
from mmprep.media.resize import Pixels, canvas, centred, render, size_of
from mmprep.media.source import name_of
from mmprep.media.video import Clip, read_frames
from mmprep.media.video.sampling import target_rate
from mmprep.media.video.timeline import Timeline
from mmprep.models.budgets import Budgets
from mmprep.models.parts.frames import count_timing, timing
from mmprep.sample import Image, Video

CELL = 16
STRIDE = 4
"""A video autoencoder takes cells of 16 pixels, and 4k + 1 frames."""


def vace_size(size: Size, max_pixels: int) -> Size:
    """VACE's size for a video: about its shape, within `max_pixels` and its own area.

    >>> vace_size((720, 1280), 480 * 832), vace_size((256, 256), 480 * 832)
    ((480, 832), (256, 256))
    """
    cells = max(1, min(max_pixels / CELL**2, (size[0] // CELL) * (size[1] // CELL)))
    rows = min(max(1, round(math.sqrt(cells * size[0] / size[1]))), int(cells))
    return rows * CELL, int(cells / rows) * CELL


def frame_budget(size: Size, max_pixels: int, max_frames: int) -> int:
    """In VACE a video that is smaller than `max_pixels` may have that many more frames.

    >>> frame_budget((720, 1280), 480 * 832, 17), frame_budget((256, 256), 480 * 832, 17)
    (17, 117)
    """
    most = max_pixels / CELL**2
    cells = max(1, min(most, (size[0] // CELL) * (size[1] // CELL)))
    return (int(most * ((max_frames - 1) // STRIDE + 1) / cells) - 1) * STRIDE + 1


def whole_strides(frames: int) -> int:
    """
    >>> [whole_strides(n) for n in (0, 1, 4, 5, 20)]
    [1, 1, 1, 5, 17]
    """
    return max(0, frames - 1) // STRIDE * STRIDE + 1


def spread_frames(
    starts: Sequence[float], end: float, rate: float, most: int, keep_last: bool
) -> list[int]:
    """The frames showing at evenly spaced times: about `rate` a second, or over the whole video.

    `starts` are the frames' times, and `end` is when the last one stops showing.
    """
    middle = (starts[-1] + end) / 2
    count = whole_strides(min(most, len(starts) if keep_last else int(middle * rate)))
    step = (middle if keep_last else count / rate) / max(1, count - 1)
    # Times may be rounded to milliseconds, and one that falls on a frame's start is that frame's.
    return [bisect_right(starts, i * step + 6e-4) - 1 for i in range(count)]


def covering(size: Size, target: Size) -> Size:
    """The size to scale to before the middle is cut out.

    >>> covering((720, 1280), (480, 832))
    (480, 853)
    """
    scale = max(target[0] / size[0], target[1] / size[1])
    return round(scale * size[0]), round(scale * size[1])


def fitting(size: Size, target: Size) -> Size:
    """The size to scale to before padding.

    >>> fitting((100, 300), (480, 832))
    (277, 832)
    """
    scale = min(target[0] / size[0], target[1] / size[1])
    return max(1, int(scale * size[0])), max(1, int(scale * size[1]))


_SHAPE_TOLERANCE = 1.03
"""Between aspect ratios. Encoders round sizes, but a larger difference misaligns the pixels."""


@dataclass(frozen=True)
class AlignedMedia:
    pixels: dict[str, Pixels]
    """By kind, [frames, H, W, channels]. A still has one frame."""
    steps: dict[str, Steps]
    """Of those that a loader could decode again."""
    size: Size
    rate: float | None
    """Of the kept frames. A still has none."""
    facts: dict[str, dict[str, Any]]
    """By kind, fields of `MediaItem`."""


@dataclass(frozen=True)
class Canvas:
    vace: bool
    max_pixels: int
    size: Size | None
    max_frames: int
    fps: float
    keep_last: bool
    still_frames: int
    decoder: str

    @property
    def budgets(self) -> tuple[str, ...]:
        return ("max_frames",) + ("max_pixels",) * (not self.size) + ("fps",) * (not self.keep_last)

    def within(self, budgets: Budgets) -> Self:
        frames, pixels = (
            budgets.max_frames or self.max_frames,
            budgets.max_pixels or self.max_pixels,
        )
        if frames != (whole := whole_strides(frames)):
            raise SettingsError(f"--max-frames {frames} is not 4k + 1; try {whole}")
        if pixels < (cell := CELL**2):
            raise SettingsError(f"--max-pixels {pixels} counts pixels; give at least {cell}")
        return replace(self, max_frames=frames, max_pixels=pixels, fps=budgets.fps or self.fps)

    def align(self, media: Mapping[str, Image | Video], notes: set[str]) -> AlignedMedia:
        """By kind, the target first. All get the same frame numbers, scale and crop."""
        firsts, timelines = {}, {}
        for kind, item in media.items():
            if isinstance(item, Image):
                firsts[kind] = read_image(item, notes)
            else:  # Only a decoded frame tells the upright size, which the frames depend on.
                clip = read_frames(item, lambda _: [0], _first, self.decoder)
                firsts[kind], timelines[kind] = clip.pixels, self._timed(clip.timeline)
                count_timing(item, timelines[kind], notes)
        source_size = size_of(firsts[TARGET])
        for kind, first in firsts.items():
            _require_same_shape(media[kind], size_of(first), source_size)
        size = self.size or vace_size(source_size, self.max_pixels)
        indices, rate = [0] * self.still_frames, None
        if timelines:
            timeline, frames = next(iter(timelines.values())), min(map(len, timelines.values()))
            if len(set(map(len, timelines.values()))) > 1:
                notes.add("target, source and mask of different lengths, cut to the shortest")
            indices, rate = self._choose(timeline, frames, source_size)
            if (frames - 1 - indices[-1]) * rate > timeline.fps * STRIDE:
                notes.add("video cut by --max-frames")
        faults.require_storable(name_of(media[TARGET]), len(indices), *size)
        pixels, steps = {}, {kind: _crop(size_of(first), size) for kind, first in firsts.items()}
        facts: dict[str, dict[str, Any]] = {}
        for kind, item in media.items():
            if isinstance(item, Image):
                pixels[kind] = canvas(firsts[kind], steps[kind])[None]
                facts[kind] = {
                    "source_size": size_of(firsts[kind]),
                    "frame_indices": [0] * len(indices),
                }
                continue
            kept = self._frames(item, indices, size)
            pixels[kind] = kept.pixels
            facts[kind] = timing(replace(kept, timeline=self._timed(kept.timeline)))
            if not kept.repeatable:
                del steps[kind]
        if MASK in pixels:
            pixels[MASK] = pixels[MASK][..., :1]
        return AlignedMedia(pixels, steps, size, rate, facts)

    def _timed(self, timeline: Timeline) -> Timeline:
        """Frames without times are taken to be at the training rate."""
        if not timeline.assumed:
            return timeline
        return replace(timeline, time_base=1 / Fraction(self.fps), fps=self.fps)

    def _choose(self, timeline: Timeline, frames: int, size: Size) -> tuple[list[int], float]:
        most = self.max_frames
        if self.vace and not self.size:
            most = frame_budget(size, self.max_pixels, most)
        if not (self.vace or self.keep_last):
            named, interval = target_rate(timeline.fps, self.fps)
            kept = range(0, frames, interval)
            return list(kept[: whole_strides(min(most, len(kept)))]), named or self.fps
        starts = [timeline.seconds(index) for index in range(frames)]
        end, rate = starts[-1] + 1 / timeline.fps, min(timeline.fps, self.fps)
        indices = spread_frames(starts, end, rate, most, self.keep_last)
        return indices, round(len(indices) / end, 2) if self.keep_last else rate

    def _frames(self, video: Video, indices: list[int], size: Size) -> Clip[Pixels]:
        def choose(timeline: Timeline) -> list[int]:
            if indices[-1] >= len(timeline):
                raise faults.damaged(name_of(video), "it has fewer frames than its packets say")
            return indices

        def collect(frames: Iterator[Pixels], count: int) -> Pixels:
            shapes = {"pixels": (count, *size, 3)}
            return render(frames, shapes, lambda frame: {"pixels": [_crop(frame, size)]})["pixels"]

        return read_frames(video, choose, collect, self.decoder)


def _first(frames: Iterator[Pixels], _: int) -> Pixels:
    (first,) = frames  # To the end, where a decoder learns whether the packets told the truth.
    return first


def _require_same_shape(media: Image | Video, size: Size, target: Size) -> None:
    ratio = size[1] * target[0] / (size[0] * target[1])
    if not 1 / _SHAPE_TOLERANCE < ratio < _SHAPE_TOLERANCE:
        raise BadSample(
            "bad_media",
            f"{name_of(media)} is {size[1]}x{size[0]} and its target {target[1]}x{target[0]}, so "
            "they cannot be aligned; give them one shape",
        )


def _crop(source: Size, size: Size) -> Steps:
    scaled = covering(source, size)
    faults.require_sane_size("a frame, once scaled to cover the canvas,", *scaled)
    return Resize(scaled, "bicubic"), Centre(size)


def references(
    images: Sequence[Image], size: Size, notes: set[str] | None = None
) -> Iterator[Pixels]:
    """Each [1, H, W, 3], on white. VACE scales these bilinearly, without antialiasing."""
    for image in (read_image(source, notes) for source in images):
        planes = torch.from_numpy(image.astype(np.float32)).permute(2, 0, 1)[None]
        fitted = fitting(size_of(image), size)
        scaled = torch.nn.functional.interpolate(planes, fitted, mode="bilinear")
        pixels = scaled[0].permute(1, 2, 0).round().byte().numpy()
        yield centred(pixels, size, (255, 255, 255))[None]
