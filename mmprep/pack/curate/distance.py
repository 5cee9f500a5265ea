"""How far apart two signatures are, on a scale where copies lie within 1.

It is the largest difference in any cell, so one changed word of a form is not averaged away.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmprep.format.measures import BANDS, COLOUR_SIDE, ENVELOPE, FRAMES, SIDE

Signatures = NDArray[np.uint8]

SKETCH = 12
_SECONDS, _SHARE = 0.2, 0.01
"""By how much the durations of copies may differ: codecs pad, and containers round."""
_STEPS = 15
"""Of a sketch's weights. With whole numbers, float32 sums are exact in any order."""


def _picture(grey: int, others: int) -> list[int]:
    return [grey] * SIDE**2 + [others] * (2 * COLOUR_SIDE**2 + 2)


_TOLERANCES = {
    "image": np.array(_picture(10, 10), np.float32),
    "video": np.array(_picture(24, 24) * FRAMES, np.float32),
    "audio": np.array([32] * ENVELOPE + [64] * BANDS, np.float32),
}
"""The levels by which each byte of a copy's signature may differ."""


def distances(
    kind: str, left: Signatures, right: Signatures, durations: tuple[NDArray[Any], NDArray[Any]]
) -> NDArray[np.float32]:
    """Of each row of `left` from that of `right`. A duration that is unknown, NaN, has no say."""
    levels = np.maximum(left, right) - np.minimum(left, right)
    apart = np.abs(durations[0] - durations[1]) / (_SECONDS + _SHARE * np.maximum(*durations))
    return np.asarray(np.fmax((levels / _TOLERANCES[kind]).max(axis=1), apart), np.float32)


def sketches(kind: str, signatures: Signatures) -> NDArray[np.float32]:
    """The lowest frequencies. Two sketches differ by about their cells' root mean square
    difference at most, on the scale of `distances`."""
    basis = _basis(kind)
    scale = np.linalg.norm(basis, axis=0) * np.sqrt(basis.any(axis=1).sum()) * _TOLERANCES[kind][0]
    return np.asarray(signatures.astype(np.float32) @ basis / scale, np.float32)


@cache
def _basis(kind: str) -> NDArray[np.float32]:
    def wave(frequency: int, count: int) -> NDArray[np.float64]:
        return np.cos(np.pi * frequency * (np.arange(count) + 0.5) / count)

    if kind == "audio":
        rows = [np.pad(wave(n + 1, ENVELOPE), (0, BANDS)) for n in range(SKETCH)]
    else:
        frames = FRAMES if kind == "video" else 1
        size = len(_TOLERANCES["image"])
        orders = sorted(np.ndindex(4, 4), key=sum)[1 : SKETCH // frames + 1]
        planes = [np.outer(wave(y, SIDE), wave(x, SIDE)).ravel() for y, x in orders]
        rows = [
            np.pad(plane, (frame * size, (frames - frame) * size - SIDE**2))
            for frame in range(frames)
            for plane in planes
        ]
    return np.round(np.array(rows).T * _STEPS).astype(np.float32)
