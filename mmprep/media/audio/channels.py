"""From a recording's channels to the one signal that a model hears."""

import numpy as np
from numpy.typing import NDArray

from mmprep.errors import BadSample

Wave = NDArray[np.float32]

_PROBED = 1024
"""Samples of each block by which its power is judged."""
_CANCELLED = 0.01
"""Of the power that the mean of unrelated channels has: 20 dB below it."""


class Downmix:
    """Gives the mean or the chosen channel of each block of one recording."""

    def __init__(self, name: str, channel: int | None = None) -> None:
        self._name, self._channel = name, channel
        self._power = self._unrelated_power = 0.0
        self.mixed = 1
        """The most channels that it has averaged."""

    def __call__(self, block: Wave) -> Wave:
        """Of [channels, samples]. Adding rows is much faster than reducing a short axis."""
        count = len(block)
        if self._channel is not None or count == 1:
            require_channel(self._name, self._channel or 0, count)
            return np.ascontiguousarray(block[self._channel or 0])
        total: Wave = block[0] + block[1]
        for channel in block[2:]:
            total += channel
        total /= np.float32(count)
        step = block.shape[1] // _PROBED | 1
        self._power += step * _energy(total[::step])
        self._unrelated_power += step * _energy(block[:, ::step]) / count**2
        self.mixed = max(self.mixed, count)
        return total

    def require_audible(self) -> None:
        """One channel wired the wrong way round makes the mean of two silent."""
        if self._power < _CANCELLED * self._unrelated_power:
            raise BadSample(
                "bad_media",
                f"the channels of {self._name} cancel each other, so their mean is nearly silent; "
                "give the record `channel: 0`, or encode with --audio-channel first",
            )


def _energy(samples: Wave) -> float:
    return float(np.vdot(samples, samples))


def require_channel(name: str, channel: int, count: int) -> None:
    if not 0 <= channel < count:
        raise BadSample(
            "bad_record",
            f"{name} has {count} channel(s), so no channel {channel}; count `channel` from 0, or "
            "ingest with --ignore channel if the file is that channel already",
        )
