"""Decoding media for a processor, and letting it choose the frames."""

import random
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mmprep.errors import BadSample, cause_of
from mmprep.media import faults
from mmprep.media.audio import read_audio
from mmprep.media.image import ImageFile
from mmprep.media.resize import Pixels, resize
from mmprep.media.source import name_of
from mmprep.media.video import ChosenFrames
from mmprep.media.video.sampling import FrameRule
from mmprep.media.video.timeline import Timeline
from mmprep.models.generic.processor import Decoded, Processor
from mmprep.models.parts.base import Context
from mmprep.models.parts.frames import Frames, timing
from mmprep.sample import Audio, Media, Video

_SHORTEST_SOUND, LONGEST_SOUND = 0.1, 3600
"""In seconds."""
FRAME_BUDGETS = ("frame_sampling", "fps", "min_frames", "max_frames")


@dataclass(frozen=True)
class ProcessorRule(FrameRule):
    """The video processor chooses the frames."""

    processor: Processor | None = field(default=None, repr=False)

    @property
    def budgets(self) -> tuple[str, ...]:
        return FRAME_BUDGETS[1:]

    def choose(self, timeline: Timeline, draw: random.Random) -> list[int]:
        from transformers.video_utils import VideoMetadata

        if timeline.assumed:  # Sampled already, at a rate that no one knows.
            return list(range(len(timeline)))
        assert self.processor
        videos, options = self.processor.component("video"), self.processor.options("video")
        try:
            options = videos._merge_and_standardize_kwargs(**options)
            options.pop("video_metadata", None)
            indices = videos.sample_frames(metadata=VideoMetadata(**_header(timeline)), **options)
        except Exception as error:
            raise BadSample(
                "bad_media",
                f"the processor cannot choose among {len(timeline)} frames ({cause_of(error)}); "
                "choose them with --max-frames",
            ) from None
        return [int(index) for index in indices]


def _header(timeline: Timeline) -> dict[str, Any]:
    return {"total_num_frames": len(timeline), "fps": timeline.fps, "duration": timeline.duration}


def frames_for(processor: Processor) -> Frames:
    videos = processor.component("video")
    if processor.options("video").get("do_sample_frames", videos.do_sample_frames) or (
        processor.arguments.get("videos_kwargs", {}).keys() & {"fps", "num_frames"}
    ):
        return Frames(ProcessorRule("processor", None, 1, 1_000_000, processor=processor))
    return Frames(FrameRule.of("uniform", max_frames=getattr(videos, "num_frames", None)))


def decode(
    media: Media, context: Context, processor: Processor, frames: Frames | None
) -> tuple[Decoded, dict[str, Any]]:
    name = name_of(media)
    if isinstance(media, Audio):
        rate = processor.component("audio").sampling_rate
        wave, cut = read_audio(media, rate, rate * LONGEST_SOUND)
        if cut:
            raise BadSample("too_large", f"{name} lasts over {LONGEST_SOUND} s; give it a `clip`")
        if len(wave) < _SHORTEST_SOUND * rate:
            raise BadSample(
                "bad_media",
                f"{name} lasts {1000 * len(wave) / rate:.0f} ms, too short to encode; replace it",
            )
        return Decoded("audio", wave), {"duration": len(wave) / rate}
    if not isinstance(media, Video):
        image = ImageFile(media)
        context.notes.update(image.notes)
        return Decoded("image", image.pixels()), {"source_size": image.size}

    def stacked(chosen: ChosenFrames, count: int) -> Pixels:
        size = chosen.header.source_size
        faults.require_storable(name, count, *size)
        pixels = np.empty((count, *size, 3), np.uint8)
        for target, frame in zip(pixels, chosen, strict=True):
            target[...] = resize(frame, size, "bicubic")
        return pixels

    assert frames
    clip = frames.read(media, context, stacked)
    height, width = clip.source_size
    metadata = {"frames_indices": clip.indices, "height": height, "width": width}
    return Decoded("video", clip.pixels, _header(clip.timeline) | metadata), timing(clip)
