"""A sound as one run of log-mel frames, for encoders that take any length."""

from abc import abstractmethod
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mmprep.errors import BadSample
from mmprep.format.layouts import MelFrames
from mmprep.media import faults
from mmprep.media.audio import read_audio
from mmprep.media.audio.channels import Wave
from mmprep.media.audio.mel import MelFilters, log_mel
from mmprep.media.source import name_of
from mmprep.models.budgets import Budgets
from mmprep.models.parts.base import Context, EncodedMedia, MediaPart
from mmprep.models.parts.windows import with_channel
from mmprep.sample import Audio, Media


@dataclass(frozen=True)
class Spectrogram(MediaPart):
    layout: MelFrames
    _: KW_ONLY
    prompt: str
    rate: int
    hop: int
    filters: NDArray[np.float32] = field(repr=False)
    """[bands, FFT size / 2 + 1]"""
    longest: int
    """In samples. The rest is cut off, and counted."""
    audio_channel: str | None = None

    @property
    def budgets(self) -> tuple[str, ...]:
        return ("audio_channel",)

    def within(self, budgets: Budgets) -> Self:
        return replace(self, audio_channel=budgets.audio_channel or self.audio_channel)

    @abstractmethod
    def features(self, wave: Wave) -> tuple[NDArray[np.float16], int]:
        """[bands, frames], and how many of those are valid. May raise `OverflowError`."""

    @property
    def example_prompt(self) -> str:
        return self.placeholder.text + self.prompt

    def encode(self, media: Media, context: Context) -> EncodedMedia:
        assert isinstance(media, Audio)
        heard = with_channel(media, self.audio_channel, context.notes)
        name, (wave, cut) = name_of(media), read_audio(heard, self.rate, self.longest)
        seconds = len(wave) / self.rate
        if cut:
            context.notes.add(f"sound cut to {seconds:.0f} s")
        if len(wave) < 2 * self.filters.shape[1]:
            raise BadSample(
                "bad_media",
                f"{name} lasts {1000 * seconds:.0f} ms, too short for this model; replace it",
            )
        try:
            mel, valid = self.features(wave)
        except OverflowError as error:
            raise faults.damaged(name, error) from None
        facts = {"window_frames": [valid], "duration": seconds}
        return EncodedMedia(self.prompt, [self.layout.tokens(valid)], {"mel": mel}, valid, facts)


@dataclass(frozen=True)
class WhisperSpectrogram(Spectrogram):
    """Whisper's features, without its padding."""

    @cached_property
    def _bank(self) -> MelFilters:
        return MelFilters(self.filters)

    def features(self, wave: Wave) -> tuple[NDArray[np.float16], int]:
        frames = len(wave) // self.hop
        return log_mel(wave, frames, len(wave), self.hop, self._bank), frames


@dataclass(frozen=True, kw_only=True)
class GemmaSpectrogram(Spectrogram):
    """Natural logarithms of magnitudes. A frame that reaches past the sound is zero."""

    frame: int
    floor: float

    @cached_property
    def _bank(self) -> tuple[Any, Any]:
        import torch

        return torch.hann_window(self.frame), torch.tensor(self.filters)

    def features(self, wave: Wave) -> tuple[NDArray[np.float16], int]:
        import torch

        taper, filters = self._bank
        signal = torch.nn.functional.pad(torch.from_numpy(wave), (self.frame // 2, 0))
        # The processor asks for one sample more than a frame, and pads a sound to 128 samples.
        valid, stored = (
            (len(signal) + padding - self.frame - 1) // self.hop + 1
            for padding in (0, -len(wave) % 128)
        )
        slices = signal.unfold(0, self.frame, self.hop)[:valid] * taper
        spectrum = torch.view_as_real(torch.fft.rfft(slices, 2 * (filters.shape[1] - 1)))
        magnitudes = spectrum[..., 0].square().addcmul_(spectrum[..., 1], spectrum[..., 1]).sqrt_()
        levels = (filters @ magnitudes.T).add_(self.floor).log_()
        if not levels.isfinite().all():
            raise OverflowError("the samples are far outside the range -1 to 1")
        return torch.nn.functional.pad(levels, (0, stored - valid)).half().numpy(), valid
