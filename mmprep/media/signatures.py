"""Small likenesses of pictures and sounds, which survive recompression and resizing.

A perceptual hash keeps only the signs of a picture's coarsest frequencies, and so gives one value
to all the forms or charts of one template. These keep the levels of a thumbnail.
"""

import math
from functools import cache, lru_cache

import numpy as np
from numpy.typing import NDArray

from mmprep.format.item_measures import BANDS, COLOUR_SIDE, ENVELOPE, SIDE

SOUND_SECONDS = 10
"""A signature covers so much of a sound, from its start."""

LEAST_SIDE = 5 * SIDE
"""Of a scale that gives nearly a picture's signature. At less, copies of forms are missed."""

_WIDE = 4 * SIDE
_YCC = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]], np.float32)
_LEAST_CONTRAST = 48
"""A flatter thumbnail is stretched no more than one with so many levels, lest noise decide."""
_FLAT = 8
"""Levels within which all of a blank picture lies, in each channel."""
_SILENT = 1e-3
"""The peak of a silent sound: -60 dBFS."""
_LOW_RATE, _TAPS, _BLOCK, _FRAME = 4000, 6, 64, 256
"""Codecs and resamplers leave the lowest frequencies alone, so only those are kept."""
_SMOOTHING = np.hanning(26)[1:-1]
_EDGES = np.linspace(-1.65, 1.65, 4 * ENVELOPE + len(_SMOOTHING) - 3)
"""In spreads from the centre. An even sound ends at 1.73."""

Floats = NDArray[np.float32]


def _triangles(centres: NDArray[np.float64], reach: float, count: int) -> Floats:
    """[centres, count] weights that average around each centre."""
    weights = (1 - np.abs(np.arange(count) + 0.5 - centres[:, None]) / reach).clip(0)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)


@lru_cache(1024)
def _shrinking(cells: int, length: float) -> Floats:
    centres = (np.arange(cells) + 0.5) * length / cells
    return _triangles(centres, max(length / cells, 1), math.ceil(length))


@cache
def _across() -> Floats:
    """From a row of RGB pixels to its cells of grey, and then of the two colour differences."""
    sides = zip((SIDE, COLOUR_SIDE, COLOUR_SIDE), _YCC, strict=True)
    return np.vstack([np.kron(_shrinking(side, _WIDE), mix) for side, mix in sides]).T.copy()


def picture_signature(pixels: NDArray[np.uint8]) -> tuple[bytes, bool]:
    """Of [H, W, 3]. Also whether the picture is blank."""
    from mmprep.media.resize import resize  # Text needs no Pillow.

    # Down first, which torch does at twice the speed. The last step is in floats, or stretching
    # the contrast would magnify the rounding.
    rows = resize(pixels, (SIDE, pixels.shape[1]), "bilinear")
    return _signature(resize(rows, (SIDE, _WIDE), "bilinear").astype("f4"), pixels)


def shrunk_signature(pixels: NDArray[np.uint8], extent: tuple[float, float]) -> tuple[bytes, bool]:
    """Nearly the same, without torch, of a picture that was decoded at a fraction of its size.

    `extent` is that size before it was rounded up. No side is below `LEAST_SIDE`.
    """
    rows = _shrinking(SIDE, extent[0]) @ pixels.reshape(len(pixels), -1).astype("f4")
    columns = rows.reshape(SIDE, -1, 3).swapaxes(1, 2).reshape(3 * SIDE, -1)
    wide = (columns @ _shrinking(_WIDE, extent[1]).T).reshape(SIDE, 3, _WIDE)
    return _signature(wide.swapaxes(1, 2), pixels)


def _signature(wide: Floats, pixels: NDArray[np.uint8]) -> tuple[bytes, bool]:
    cells = wide.reshape(SIDE, -1) @ _across()
    grey, colour = cells[:, :SIDE], _shrinking(COLOUR_SIDE, SIDE) @ cells[:, SIDE:]
    low, high = float(grey.min()), float(grey.max())
    grey = (grey - low) * (255 / max(high - low, _LEAST_CONTRAST)) + 0.5
    colour += 128
    levels = grey.astype(np.uint8).tobytes() + colour.astype(np.uint8).tobytes()
    blank = high - low <= _FLAT and all(np.ptp(pixels[..., c]) <= _FLAT for c in range(3))
    return levels + bytes([round(low), round(high)]), blank


def sound_signature(wave: Floats, rate: int) -> tuple[bytes | None, bool]:
    """Its loudness over time and its mean spectrum, below 1.5 kHz. Also whether it is silent.

    A sound of which that part is empty has no signature, or it would match every other such.
    """
    from scipy.fft import rfft

    step, taps = _low_pass(rate)
    start = wave[: SOUND_SECONDS * rate]
    if len(start) < (least := step * (_FRAME + _TAPS)):
        start = np.pad(start, (0, least - len(start)))
    phases = taps @ start[: len(start) // step * step].reshape(-1, step).T
    low = phases[0, : 1 - _TAPS]
    for tap in range(1, _TAPS):
        low += phases[tap, tap : tap + len(low)]
    low -= low.mean()
    blocks = low[: len(low) // _BLOCK * _BLOCK].reshape(-1, _BLOCK)
    energy = np.einsum("ij,ij->i", blocks, blocks).astype(np.float64)
    silent = bool(energy.max() < _BLOCK * _SILENT**2 and np.abs(wave).max(initial=0) < _SILENT)
    if not 0 < energy.sum() < np.inf:
        return None, silent

    spectra = rfft(low[: len(low) // _FRAME * _FRAME].reshape(-1, _FRAME)).view(np.float32)
    power = np.einsum("ij,ij->j", spectra, spectra).reshape(-1, 2).sum(axis=1)
    bands = np.sqrt(_bands(rate / step) @ power)
    levels = np.append(_envelope(energy), bands * (255 / (bands.max() or 1)))
    return np.fmin(np.fmax(levels + 0.5, 0), 255).astype(np.uint8).tobytes(), silent


def _envelope(energy: NDArray[np.float64]) -> NDArray[np.float64]:
    """Around the sound's centre and as wide as its spread, which a codec's delay cannot move."""
    times, weights = np.arange(len(energy)) + 0.5, np.sqrt(np.sqrt(energy))
    centre = weights @ times / (total := weights.sum())
    spread = max(np.sqrt(weights @ (times - centre) ** 2 / total), 1)
    edges = centre + spread * _EDGES
    until = np.interp(edges, np.arange(len(energy) + 1), np.append(0, energy.cumsum()))
    loudness = np.convolve(np.diff(until), _SMOOTHING, "valid")[::4].clip(0) ** 0.25
    # In deviations, so that steady sounds such as rain are told apart by their small changes.
    mean = loudness.mean()
    return np.asarray(128 + 50 * (loudness - mean) / (max(loudness.std(), mean / 100) or 1))


@cache
def _low_pass(rate: int) -> tuple[int, Floats]:
    """Every how many samples one is kept, and a filter that is the same in seconds at any rate."""
    step, span = max(1, round(rate / _LOW_RATE)), _TAPS / _LOW_RATE / 1.1
    times = (np.arange(_TAPS * step) - (_TAPS * step - 1) / 2) / rate
    taps = np.cos(np.pi * (times / span).clip(-0.5, 0.5)) ** 2 * np.sinc(3000 * times)
    return step, (taps / taps.sum()).reshape(_TAPS, step).astype(np.float32)


@cache
def _bands(rate: float) -> Floats:
    """At the same frequencies for every sample rate."""
    centres = np.linspace(100, 1500, BANDS) * _FRAME / max(rate, 3200) + 0.5
    return _triangles(centres, 2 * (centres[1] - centres[0]), _FRAME // 2 + 1)
