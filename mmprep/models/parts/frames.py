"""What the parts for video share: choosing frames within budgets, and recording their times."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from mmprep.errors import BadSample, SettingsError
from mmprep.media.image import ImageFile
from mmprep.media.source import name_of
from mmprep.media.video import Clip, Collect, Still, VideoHeader, read_frames
from mmprep.media.video.read import T
from mmprep.media.video.sampling import FrameRule, thinned
from mmprep.media.video.timeline import Timeline
from mmprep.models.budgets import Budgets
from mmprep.models.parts.base import Context
from mmprep.sample import Video

_SAME_RATE = 0.05
"""Datasets round 29.97 to 30, or cut it to 29."""


@dataclass(frozen=True)
class Frames:
    rule: FrameRule
    total_frames: int | None = None
    exact: bool = False
    """Every video gets `max_frames`, since the model takes a row's videos as one array."""
    given: Budgets = field(default_factory=Budgets, repr=False)
    """What budgets have set. It holds on when a record names another method."""

    @property
    def budgets(self) -> tuple[str, ...]:
        return ("frame_sampling", *self.rule.budgets, *([] if self.exact else ["total_frames"]))

    def within(self, budgets: Budgets) -> Self:
        if budgets.frame_sampling not in (None, self.rule.method):
            most = self.rule.max_frames if self.exact else None
            rule = FrameRule.of(str(budgets.frame_sampling), group=self.rule.group, max_frames=most)
            return replace(self, rule=rule).within(self.given).within(budgets)
        rule = self.rule
        least, most = budgets.bounds("min_frames", "max_frames", rule.min_frames, rule.max_frames)
        if most < rule.group:
            raise SettingsError(f"--max-frames {most} is too few; this model needs {rule.group}")
        rule = replace(
            rule, fps=budgets.fps or rule.fps, min_frames=min(least, most), max_frames=most
        )
        given = {
            name: getattr(rule, name)
            for name in ("fps", "min_frames", "max_frames")
            if getattr(budgets, name) or getattr(self.given, name)
        }
        total = budgets.total_frames or self.total_frames
        return replace(self, rule=rule, total_frames=total, given=Budgets(**given))

    def read(self, video: Video, context: Context, collect: Collect[T]) -> Clip[T]:
        clip = read_frames(
            video, lambda t: self._choose(t, video, context), collect, context.decoder
        )
        if not isinstance(video, Still):
            count_timing(video, clip.timeline, context.notes)
        elif video.frames:
            context.notes.update(ImageFile(video.frames[0]).notes)
        return clip

    def _choose(self, timeline: Timeline, video: Video, context: Context) -> list[int]:
        rule = self.rule
        if len(timeline) < rule.group and not timeline.listed:
            raise BadSample(
                "bad_media",
                f"{name_of(video)} has {len(timeline)} frame(s), and this model needs "
                f"{rule.group}; list it as an image",
            )
        if self.total_frames and not self.exact:
            most = min(rule.max_frames, max(rule.group, self.total_frames // context.videos))
            rule = replace(rule, min_frames=min(rule.min_frames, most), max_frames=most)
        if isinstance(video, Still):
            indices = list(range(len(timeline)))
        else:
            indices = rule.choose(timeline, context.draw) or [0]
        if context.snap and (moved := timeline.snapped(indices, context.snap)) != indices:
            context.notes.add("video with frames moved to key frames by --snap-frames")
            indices = moved
        if not self.exact:
            return indices
        return thinned(indices, rule.max_frames) + indices[-1:] * (rule.max_frames - len(indices))


def count_timing(video: Video, timeline: Timeline, notes: set[str]) -> None:
    """What the record says of the video's times, where that decides them or does not hold."""
    if timeline.assumed:
        notes.add(f"frames without a rate, taken as {timeline.fps:g} a second")
    elif timeline.listed:
        notes.add("frames without times, taken to be at the record's fps")
    elif video.fps and abs(video.fps / timeline.fps - 1) > _SAME_RATE:
        notes.add("an fps that is not the video's own, ignored; target_fps sets the rate to keep")
    if video.clip and (video.clip[1] or 0) > timeline.start + timeline.duration + 1:
        notes.add("clip that ends after its media does")


def timing(header: VideoHeader) -> dict[str, Any]:
    """Fields of `MediaItem`."""
    timeline = header.timeline
    return {
        "source_size": header.source_size,
        "duration": timeline.duration,
        "source_fps": timeline.fps,
        "source_frames": len(timeline),
        "frame_indices": [timeline.first + index for index in header.indices],
        "timestamps": [timeline.seconds(index) for index in header.indices],
    }
