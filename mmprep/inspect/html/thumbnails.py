"""A look at the files that a sample refers to, before any model has seen them."""

from collections.abc import Iterator

import numpy as np
from PIL import Image as Picture

from mmprep import storage
from mmprep.errors import BadSample, RunError
from mmprep.format.layouts.base import PREVIEW_FRAMES, evenly
from mmprep.format.meta import Mark
from mmprep.inspect.html.figures import LARGE, SMALL, Figure, Gallery, shrunk
from mmprep.inspect.transcript import describe_part
from mmprep.media.audio import read_audio
from mmprep.media.image import read_image
from mmprep.sample import Audio, Box, Image, Media, Points, Sample, Video

_RATE, _SECONDS = 8000, 30
_WAVE = 720, 97
_EXTENTS = {"0-1": (1, 1), "0-1000": (1000, 1000)}


def galleries(sample: Sample, locations: tuple[str, ...]) -> Iterator[Gallery]:
    """As in `encode`, a URL is read only if it lies under one of the `locations`."""
    turns = [*sample.messages, *(sample.chosen or ()), *(sample.rejected or ())]
    prompts = [part for turn in turns for part in turn.content if isinstance(part, Box | Points)]
    urls = (file.path for file in sample.files() if storage.is_remote(file.path))
    allowed, seen = all(storage.lies_under(url, locations) for url in urls), 0
    for media in sample.media():
        figures, note = [], "" if allowed else "The sample has a URL that was not allowed."
        try:
            if allowed:
                figures = _figures(media, [prompt for prompt in prompts if prompt.of == seen])
        except (BadSample, RunError, OSError) as error:
            note = f"It cannot be shown: {error}"
        yield Gallery(describe_part(media), figures, note)
        seen += isinstance(media, Image | Video)


def _figures(media: Media, prompts: list[Box | Points]) -> list[Figure]:
    if isinstance(media, Image):
        pixels = read_image(media)
        figures, size = [Figure.of(shrunk(pixels, LARGE))], (pixels.shape[0], pixels.shape[1])
    elif isinstance(media, Video):
        from mmprep.media.video import read_frames

        clip = read_frames(
            media,
            lambda timeline: evenly(len(timeline), PREVIEW_FRAMES),
            lambda frames, _: [shrunk(frame, SMALL) for frame in frames],
        )
        times = (f"{clip.timeline.seconds(index):.2f} s" for index in clip.indices)
        figures = [Figure.of(*pair, "small") for pair in zip(clip.pixels, times, strict=True)]
        size = clip.source_size
    else:
        return [_waveform(media)] if isinstance(media, Audio) else []
    for prompt in prompts:
        height, width = _EXTENTS.get(prompt.units, size)
        places = [prompt.box] if isinstance(prompt, Box) else [point[:2] for point in prompt.points]
        for place in places:
            shares = (value / (width, height)[axis % 2] for axis, value in enumerate(place))
            figures[0].marks.append(Mark(tuple(shares), prompt.label))
    return figures


def _waveform(audio: Audio) -> Figure:
    wave, cut = read_audio(audio, _RATE, _RATE * _SECONDS)
    width, height = _WAVE
    peaks = np.maximum.reduceat(np.abs(wave), np.arange(width) * len(wave) // width)
    inside = np.abs(np.linspace(-1.1, 1.1, height))[:, None] <= peaks / (peaks.max() or 1) + 0.01
    pixels = np.where(inside[..., None], (130, 170, 255), (16, 18, 32)).astype(np.uint8)
    caption = f"{'the first ' * cut}{len(wave) / _RATE:.1f} s"
    return Figure.of(Picture.fromarray(pixels), caption, "wide")
