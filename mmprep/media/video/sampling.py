"""Which frames of a video to keep. Each rule is arithmetic on a count of frames and their rate."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from mmprep.media.geometry import frames_at_rate
from mmprep.media.video.timeline import Timeline


@dataclass(frozen=True)
class FrameRule:
    method: str
    """A key of `_METHODS`."""
    fps: float | None
    min_frames: int
    max_frames: int
    group: int = 1
    """The frames that the model merges into one."""

    @classmethod
    def of(cls, method: str, **given: Any) -> "FrameRule":
        """With the method's own values for those that are absent or None."""
        defaults = _METHODS[method]
        rule = cls(method, defaults.fps, defaults.min_frames, defaults.max_frames)
        return replace(rule, **{name: value for name, value in given.items() if value is not None})

    @property
    def budgets(self) -> tuple[str, ...]:
        return (*_METHODS[self.method].budgets, "max_frames")

    def choose(self, timeline: Timeline, draw: random.Random) -> list[int]:
        """Ascending frame numbers. None at all if the video has too few."""
        frames, rate = len(timeline), timeline.fps
        sampled = timeline.assumed or (timeline.listed and rate <= (self.fps or 0))
        if sampled and self.method not in _BY_COUNT:
            return thinned(list(range(frames)), self.max_frames)
        rule = replace(self, fps=None) if timeline.assumed else self
        return _METHODS[self.method].choose(rule, frames, rate, draw)


def thinned(indices: list[int], count: int) -> list[int]:
    """At most `count` of them, evenly spread.

    >>> thinned(list(range(10)), 4)
    [0, 2, 5, 7]
    """
    count = min(count, len(indices))
    return [indices[i * len(indices) // count] for i in range(count)]


def target_rate(rate: float, most: float) -> tuple[float, int]:
    """The rate that results from keeping every k-th frame so as not to pass `most`, and k.

    >>> target_rate(60, 24), target_rate(23.976, 24)
    ((20, 3), (23.976, 1))
    """
    if math.isnan(rate):
        return 0, 1
    if rate < most:
        return rate, 1
    interval = math.ceil(rate / most)
    return int(rate // interval), interval


def with_rate(caption: str, rate: float) -> str:
    """A caption that tells a video generator the rate.

    >>> with_rate("A dog.", 20)
    'A dog. 20 FPS.'
    """
    return f"{caption} {rate:g} FPS."


def _spread(first: int, last: int, count: int) -> list[int]:
    return [int(place) for place in np.linspace(first, last, count)]


def _capped(rule: FrameRule, frames: int, rate: float) -> int:
    """`max_frames`, but no more than there are, or than `fps` a second."""
    most = max(int(frames / rate * rule.fps), rule.min_frames, 2) if rule.fps else frames
    return min(rule.max_frames, most, frames)


def _uniform(rule: FrameRule, frames: int, rate: float, _: random.Random) -> list[int]:
    return _spread(0, frames - 1, _capped(rule, frames, rate))


def _vila(rule: FrameRule, frames: int, rate: float, _: random.Random) -> list[int]:
    """The nearest frames to even steps. Without `fps`, a short video repeats some."""
    count = _capped(rule, frames, rate) if rule.fps else rule.max_frames
    return [round(place) for place in np.linspace(0, frames - 1, count).tolist()]


def _stride(rule: FrameRule, frames: int, rate: float, _: random.Random) -> list[int]:
    """LongVU."""
    step = max(1, round(rate / (rule.fps or 1)))
    return thinned(list(range(0, frames, step)), rule.max_frames)


def _target_rate(rule: FrameRule, frames: int, rate: float, _: random.Random) -> list[int]:
    """MindSpeed-MM."""
    interval = target_rate(rate, rule.fps or 24)[1]
    return thinned(list(range(0, frames, interval)), rule.max_frames)


def _by_segment(
    rule: FrameRule, frames: int, draw: random.Random, pick: Callable[[int, int], int]
) -> list[int]:
    """InternVL. `pick` takes a segment's first and last frame."""
    count = draw.randint(rule.min_frames, rule.max_frames)
    segments = min(count, frames)
    edges = [i * frames // segments for i in range(segments + 1)]
    picks = [pick(start, stop - 1) for start, stop in pairwise(edges)]
    return picks + picks[-1:] * (count - segments)


def _segments(rule: FrameRule, frames: int, rate: float, draw: random.Random) -> list[int]:
    return _by_segment(rule, frames, draw, draw.randint)


def _middles(rule: FrameRule, frames: int, rate: float, draw: random.Random) -> list[int]:
    return _by_segment(rule, frames, draw, lambda first, last: (first + last) // 2)


def _periods(rule: FrameRule, frames: int, rate: float, _: random.Random) -> list[int]:
    """InternVL's `fpsX`: the middle of each period. A shorter video gives its own middle."""
    fps = min(rule.fps or 1, rate)
    middles = (round(rate * (i + 0.5) / fps) for i in range(math.ceil(frames / rate * fps)))
    return thinned([i for i in middles if i < frames] or [frames // 2], rule.max_frames)


def _qwen(rule: FrameRule, frames: int, rate: float, _: random.Random) -> list[int]:
    """qwen-vl-utils. It spaces in float32, whose rounding decides the ties."""
    import torch

    least = -(-rule.min_frames // rule.group) * rule.group
    count = frames_at_rate(frames, rate, rule.fps or 2, least, rule.max_frames, rule.group)
    return torch.linspace(0, frames - 1, count).round().long().tolist()


def _qwen3(rule: FrameRule, frames: int, rate: float, _: random.Random) -> list[int]:
    count = frames_at_rate(frames, rate, rule.fps or 2, rule.min_frames, rule.max_frames, 1)
    return [round(place) for place in np.linspace(0, frames - 1, count).tolist()]


def _smolvlm(rule: FrameRule, frames: int, rate: float, _: random.Random) -> list[int]:
    """A long video loses its first and last second."""
    fps, seconds = rule.fps or 1, frames / rate
    count = min(max(round(fps * seconds), rule.min_frames), rule.max_frames)
    first, last = int(rate), min(int(frames - rate), frames - 1)
    if seconds - 2 <= rule.max_frames * fps or first >= last:
        first, last = 0, frames - 1
    return sorted(set(_spread(first, last, count)))


def _even_steps(frames: int, count: int, shift: float) -> list[int]:
    import torch

    step = frames / count
    return torch.arange(shift * step, frames, step).int().clamp_(max=frames - 1).tolist()[:count]


def _internvl(rule: FrameRule, frames: int, rate: float, _: random.Random) -> list[int]:
    count = rule.max_frames
    if rule.fps:
        count = min(count, max(int(frames / rate * rule.fps), rule.min_frames))
    return _even_steps(frames, min(count, frames), 0.5)


def _onevision(rule: FrameRule, frames: int, rate: float, _: random.Random) -> list[int]:
    """Always `max_frames`, so a short video repeats some."""
    return _even_steps(frames, rule.max_frames, 0)


class _Method(NamedTuple):
    choose: Callable[[FrameRule, int, float, random.Random], list[int]]
    budgets: tuple[str, ...]
    """The fields that it reads besides `max_frames`."""
    fps: float | None
    min_frames: int
    max_frames: int


_METHODS = {
    "uniform": _Method(_uniform, ("fps", "min_frames"), None, 1, 8),
    "stride": _Method(_stride, ("fps",), 1.0, 1, 768),
    "target-rate": _Method(_target_rate, ("fps",), 24.0, 1, 768),
    "segments": _Method(_segments, ("min_frames",), None, 4, 12),
    "middles": _Method(_middles, ("min_frames",), None, 4, 12),
    "periods": _Method(_periods, ("fps",), 1.0, 1, 768),
    "qwen": _Method(_qwen, ("fps", "min_frames"), 2.0, 4, 768),
    "vila": _Method(_vila, ("fps", "min_frames"), None, 1, 8),
    # As the transformers video processors of these families sample.
    "qwen3": _Method(_qwen3, ("fps", "min_frames"), 2.0, 4, 768),
    "smolvlm": _Method(_smolvlm, ("fps", "min_frames"), 1.0, 1, 64),
    "internvl": _Method(_internvl, ("fps", "min_frames"), None, 1, 8),
    "onevision": _Method(_onevision, (), None, 1, 32),
}
_BY_COUNT = ("uniform", "vila", "segments", "middles", "internvl", "onevision")
"""The others aim at a rate, and leave alone a list of frames that is sampled already."""
