"""Made-up media, on which a processor shows what it does."""

import io
from collections.abc import Sequence
from functools import cache

import numpy as np
import soundfile
from PIL import Image as Pillow

from mmprep.media.resize import Pixels
from mmprep.media.source import HeldAudio, HeldImage, HeldVideo
from mmprep.sample import Media

BANDS = (20, 50), (75, 105), (170, 200)
"""The levels of each channel in the first trial picture. Usual colours of padding are in none."""


def _colours(*shape: int, bands: Sequence[tuple[int, int]] = ((0, 256),)) -> Pixels:
    least, limit = zip(*bands, strict=True)
    steps = np.random.default_rng(0).integers(least, limit, (*shape[:-2], 30, 30, 3), np.uint8)
    rows, columns = (np.arange(size) * 30 // size for size in shape[-2:])
    return steps.take(rows, -3).take(columns, -2)


def _image(pixels: Pixels) -> Media:
    Pillow.fromarray(pixels).save(file := io.BytesIO(), "BMP")
    return HeldImage("a trial image", data=file.getvalue())


def _video(pixels: Pixels) -> Media:
    np.save(file := io.BytesIO(), pixels)
    return HeldVideo("a trial video", fps=2, data=file.getvalue())


def _sound(samples: int, level: float) -> Media:
    wave = np.random.default_rng(samples).uniform(-level, level, samples)
    soundfile.write(file := io.BytesIO(), wave, 16000, format="WAV")
    return HeldAudio("a trial sound", data=file.getvalue())


@cache
def trials(kind: str) -> Sequence[Media]:
    """Two that differ in every size, and then a small and plain one for the dummy."""
    if kind == "image":
        white = np.full((64, 64, 3), 255, np.uint8)
        return _image(_colours(150, 210, bands=BANDS)), _image(_colours(1100, 700)), _image(white)
    if kind == "video":
        white = np.full((4, 64, 64, 3), 255, np.uint8)
        return (
            _video(_colours(4, 96, 160, bands=BANDS)),
            _video(_colours(8, 200, 120)),
            _video(white),
        )
    return _sound(21_000, 0.5), _sound(50_100, 0.3), _sound(8000, 0)
