"""A sound as windows of Whisper log-mel frames."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from mmprep.chat.media_position import is_numbered
from mmprep.errors import BadSample
from mmprep.format.compact import MelRecipe
from mmprep.format.layouts import MelWindows
from mmprep.media.audio.decode import channel_count
from mmprep.media.audio.mel import mel_windows, pack_filters, read_wave, window_frames
from mmprep.media.source import name_of
from mmprep.models.budgets import Budgets
from mmprep.models.parts.base import Context, EncodedMedia, MediaPart
from mmprep.models.parts.markup import Markup
from mmprep.sample import Audio, Media


@dataclass(frozen=True)
class WindowedAudio(MediaPart):
    layout: MelWindows
    _: KW_ONLY
    markup: Markup
    rate: int
    hop: int
    filters: NDArray[np.float32]
    max_windows: int
    window_overlap: float = 0.0
    audio_level: str = "keep"
    audio_channel: str | None = None
    numbered: Markup | None = None
    """In place of `markup`, for a sound that a record names as `<sound-2>`."""
    token_step: int = 1
    """A window's tokens are rounded to a multiple of this."""
    min_tokens: int = 1
    one_window: bool = False
    """No budget can give it more."""

    @property
    def budgets(self) -> tuple[str, ...]:
        windows = ("max_windows", "window_overlap") * (not self.one_window)
        return ("audio_level", "audio_channel", *windows)

    def within(self, budgets: Budgets) -> Self:
        given = {name: getattr(budgets, name) for name in budgets.given() if name in self.budgets}
        return replace(self, **given)

    def describe(self) -> dict[str, Any]:
        values = super().describe()
        return {"n_fft": 2 * (values.pop("filters").shape[1] - 1), **values}

    @cached_property
    def _packed(self) -> bytes:
        return pack_filters(self.filters)

    def encode(self, media: Media, context: Context) -> EncodedMedia:
        """Headers misstate lengths, so the sound is decoded first. Its features follow the plan."""
        assert isinstance(media, Audio)
        recipe, name = self._recipe(media), name_of(media)
        heard = with_channel(media, self.audio_channel, context.notes)
        wave, cut = read_wave(heard, recipe)
        seconds = len(wave) / self.rate
        if cut:
            by = " by --max-windows" * (not self.one_window)
            context.notes.add(f"sound cut to {seconds:.0f} s{by}")
        elif media.clip and (media.clip[1] or 0) - media.clip[0] > seconds + 1:
            context.notes.add("clip that ends after its media does")
        *whole, last = window_frames(len(wave), recipe)
        # A window without a token would have no placeholder either, and a trainer counts those.
        if whole and not self._tokens(last) and self.markup.separator is not None:
            longest = recipe.window + (len(whole) - 1) * recipe.stride
            recipe = structs.replace(recipe, longest=longest)
            wave, _ = read_wave(heard, recipe)
        part = replace(self, markup=self.numbered) if self.numbered and is_numbered(media) else self
        tensors = {"mel": mel_windows(wave, recipe, name)}
        # A recipe names no channel.
        return replace(
            part.plan(len(wave), recipe, name), tensors=tensors, repeatable=heard is media
        )

    def _tokens(self, frames: int) -> int:
        """A strided convolution and a pooling each halve a window's frames."""
        return self.token_step * round((frames + 1) // 4 / self.token_step)

    def _recipe(self, audio: Audio) -> MelRecipe:
        window = self.layout.window_frames * self.hop
        stride = max(1, window - round(self.window_overlap * self.rate))
        longest = window + (self.max_windows - 1) * stride
        features = self.hop, self.audio_level, self.layout.bands, self._packed
        return MelRecipe(self.rate, longest, window, stride, *features, audio.clip)

    def plan(self, samples: int, recipe: MelRecipe, name: str) -> EncodedMedia:
        """From the sound's length alone: all but the tensor."""
        valid, seconds = window_frames(samples, recipe), samples / self.rate
        tokens = list(map(self._tokens, valid))
        if sum(tokens) < self.min_tokens:
            raise BadSample(
                "bad_media",
                f"{name} lasts {1000 * seconds:.0f} ms, too short for this model; replace it",
            )
        return EncodedMedia(
            self.markup.prompt(len(valid)),
            runs=self.markup.runs(tokens),
            tensors={},
            cost=len(valid) * self.layout.window_frames,
            facts={"window_frames": valid, "duration": seconds},
            plan=recipe,
            shapes={"mel": (self.layout.bands, sum(map(self.layout.stored_frames, valid)))},
        )


def with_channel(audio: Audio, choice: str | None, notes: set[str]) -> Audio:
    """As `--audio-channel` says, unless the record has chosen."""
    if choice in (None, "mean") or audio.channel is not None:
        return audio
    channels, is_mp3 = channel_count(audio)
    if channels == 1 or (is_mp3 and choice == "first-unless-mp3"):
        return audio
    notes.add("sound of several channels, of which the first is heard; see --audio-channel")
    return structs.replace(audio, channel=0)
