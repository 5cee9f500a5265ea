"""How far apart two signatures are, on a scale where copies lie within 1.

Of pictures it is the largest difference in any cell, so a changed field of a form is not averaged
away. Of sounds it is the root mean square, since a codec moves each sharp onset a little.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmprep.format.item_measures import BANDS, ENVELOPE, FRAMES, PICTURE, SIDE

Signatures = NDArray[np.uint8]

SKETCH = 12
_SECONDS, _SHARE = 0.2, 0.01
"""By how much the durations of copies may differ: codecs pad, and containers round."""
_STEPS = 15
"""Of a sketch's weights. With whole numbers, float32 sums are exact in any order."""


_LEVELS = {"image": 16, "video": 24, "audio": 22}
"""By how much the signature of a copy may differ."""
_COLOUR, _SPECTRUM = 12, 80
_SKETCHED = {"image": 4, "video": 4, "audio": 14}
"""The root mean square of that difference, in the lowest frequencies."""


def distances(
    kind: str, left: Signatures, right: Signatures, durations: tuple[NDArray[Any], NDArray[Any]]
) -> NDArray[np.float32]:
    """Of each row of `left` from that of `right`. A duration that is unknown, NaN, has no say."""
    levels = left.astype(np.int16) - right
    if kind == "audio":
        shape = np.sqrt(np.square(levels[:, :ENVELOPE], dtype=np.int32).mean(axis=1))
        others = np.abs(levels[:, ENVELOPE:]).max(axis=1) / _SPECTRUM
    else:
        grey, colour = np.split(levels.reshape(len(left), -1, PICTURE), [SIDE**2], axis=2)
        # Levels count from the darkest cell, whose own error would be in them all.
        offset = grey.sum(axis=2, dtype=np.int32) / SIDE**2
        shape = np.maximum(grey.max(axis=2) - offset, offset - grey.min(axis=2)).max(axis=1)
        others = np.abs(colour).max(axis=(1, 2)) / (_COLOUR * _LEVELS[kind] / _LEVELS["image"])
    apart = np.abs(durations[0] - durations[1]) / (_SECONDS + _SHARE * np.maximum(*durations))
    return np.asarray(np.fmax(np.maximum(shape / _LEVELS[kind], others), apart), np.float32)


def sketches(kind: str, signatures: Signatures) -> NDArray[np.float32]:
    """The lowest frequencies, scaled so that those of copies lie within 1 of each other."""
    basis = _basis(kind)
    scale = np.linalg.norm(basis, axis=0) * np.sqrt(basis.any(axis=1).sum()) * _SKETCHED[kind]
    return np.asarray(signatures.astype(np.float32) @ basis / scale, np.float32)


@cache
def _basis(kind: str) -> NDArray[np.float32]:
    def wave(frequency: int, count: int) -> NDArray[np.float64]:
        return np.cos(np.pi * frequency * (np.arange(count) + 0.5) / count)

    if kind == "audio":
        rows = [np.pad(wave(n + 1, ENVELOPE), (0, BANDS)) for n in range(SKETCH)]
    else:
        frames = FRAMES if kind == "video" else 1
        orders = sorted(np.ndindex(4, 4), key=sum)[1 : SKETCH // frames + 1]
        planes = [np.outer(wave(y, SIDE), wave(x, SIDE)).ravel() for y, x in orders]
        rows = [
            np.pad(plane, (frame * PICTURE, (frames - frame) * PICTURE - SIDE**2))
            for frame in range(frames)
            for plane in planes
        ]
    return np.round(np.array(rows).T * _STEPS).astype(np.float32)
