"""From a sound to its windows of Whisper's log-mel features, for the stored frames alone."""

import math
import zlib
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from mmprep.format.compact import MelRecipe
from mmprep.format.layouts.mel_windows import stored_frames
from mmprep.media import faults
from mmprep.media.audio import read_audio
from mmprep.media.audio.decode import Wave, peak_normalised, to_int16
from mmprep.media.geometry import window_starts
from mmprep.sample import Audio

if TYPE_CHECKING:  # The process that plans loads a model's parts, and need not wait for torch.
    import torch

_BANDS_AT_ONCE = 16


class MelFilters:
    """A bank of [bands, FFT size / 2 + 1], in blocks that leave out most of its zeros."""

    def __init__(self, bank: NDArray[np.float32]) -> None:
        import torch

        self.bands, self.size = len(bank), 2 * (bank.shape[1] - 1)
        self._taper = torch.hann_window(self.size)
        self._blocks = []
        for first in range(0, self.bands, _BANDS_AT_ONCE):
            # Twice, for the squares of a bin's real and imaginary parts.
            block = bank[first : first + _BANDS_AT_ONCE].repeat(2, axis=1)
            used = np.flatnonzero(block.any(axis=0))
            bins = slice(used.min(initial=block.shape[1] - 1), used.max(initial=0) + 1)
            # torch.tensor copies into aligned memory: a BLAS may round otherwise elsewhere.
            self._blocks.append(
                (slice(first, first + len(block)), bins, torch.tensor(block[:, bins]))
            )

    def energies(self, slices: "torch.Tensor") -> "torch.Tensor":
        """[frames, size] become [bands, frames]."""
        import torch

        squares = torch.view_as_real(torch.fft.rfft(slices * self._taper)).square_().flatten(1).T
        result = torch.empty(self.bands, len(slices))
        for bands, bins, weights in self._blocks:
            torch.mm(weights, squares[bins], out=result[bands])
        return result


def log_mel(
    wave: NDArray[np.float32], frames: int, window: int, hop: int, filters: MelFilters
) -> NDArray[np.float16]:
    """[bands, frames] of `wave` padded with zeros to `window` samples.

    The frames must reach past the last that holds sound, since the floor of the result depends on
    the loudest of them.
    """
    import torch

    edge = filters.size // 2
    signal = np.empty(min(window, frames * hop + filters.size) + 2 * edge, np.float32)
    signal[edge : edge + len(wave)], signal[edge + len(wave) :] = wave, 0
    # Frames are centred, so the padded window is mirrored at its ends.
    signal[:edge], signal[-edge:] = (
        signal[2 * edge : edge : -1],
        signal[-edge - 2 : -2 * edge - 2 : -1],
    )
    slices = torch.from_numpy(signal).unfold(0, filters.size, hop)[:frames]
    levels = filters.energies(slices).clamp_(min=1e-10).log10_()
    loudest = levels.max().item()
    if not math.isfinite(loudest):
        raise OverflowError("the samples are far outside the range -1 to 1")
    return levels.clamp_(min=loudest - 8).add_(4).mul_(0.25).half().numpy()


def pack_filters(filters: NDArray[np.float32]) -> bytes:
    return zlib.compress(filters.astype("<f4").tobytes())


@lru_cache(4)
def _filters(packed: bytes, bands: int) -> MelFilters:
    return MelFilters(np.frombuffer(zlib.decompress(packed), "<f4").reshape(bands, -1))


def read_wave(source: Audio, recipe: MelRecipe, plain: bool = False) -> tuple[Wave, bool]:
    """The samples, and whether the sound went on after them."""
    wave, cut = read_audio(source, recipe.rate, recipe.longest, plain)
    if recipe.level != "keep":
        wave = peak_normalised(wave)
    if recipe.level == "peak-int16":
        wave = to_int16(wave).astype(np.float32) / np.float32(32767)
    return wave, cut


def window_frames(samples: int, recipe: MelRecipe) -> list[int]:
    """The valid mel frames of each window of a sound that is so long."""
    starts = window_starts(samples, recipe.window, recipe.stride)
    return [-(-min(recipe.window, samples - start) // recipe.hop) for start in starts]


def mel_windows(wave: Wave, recipe: MelRecipe, name: str) -> NDArray[np.float16]:
    """[bands, the stored frames of each window in turn]."""
    window, hop, filters = recipe.window, recipe.hop, _filters(recipe.filters, recipe.bands)
    starts, valid = (
        window_starts(len(wave), window, recipe.stride),
        window_frames(len(wave), recipe),
    )
    try:
        windows = [
            log_mel(wave[at : at + window], stored_frames(n, window // hop), window, hop, filters)
            for at, n in zip(starts, valid, strict=True)
        ]
    except OverflowError as error:
        raise faults.damaged(name, error) from None
    return np.concatenate(windows, axis=1) if windows[1:] else windows[0]
