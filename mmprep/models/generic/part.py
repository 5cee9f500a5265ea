"""Media decoded by mmprep, and then given to the checkpoint's own processor."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from msgspec import structs
from numpy.typing import NDArray
from torch import Tensor

from mmprep.errors import BadSample
from mmprep.format.layouts.processed import THUMBNAIL, Processed
from mmprep.media.resize import Pixels
from mmprep.media.source import name_of
from mmprep.media.video.sampling import FrameRule
from mmprep.models.budgets import Budgets
from mmprep.models.generic.blocks import Dialogue, Replacement
from mmprep.models.generic.decoding import FRAME_BUDGETS, ProcessorRule, decode
from mmprep.models.generic.layout import learn_argument, off_axis
from mmprep.models.generic.processor import Decoded, Unsupported
from mmprep.models.generic.tensors import stored
from mmprep.models.generic.trials import trials
from mmprep.models.parts.base import Context, EncodedMedia, MediaPart
from mmprep.models.parts.frames import Frames
from mmprep.models.parts.windows import with_channel
from mmprep.sample import Audio, Media

_SURELY_HEARD = 10
_THUMBNAIL_SIDE = 64
_USUAL_FRAMES, _MOST_FRAMES = 8, 768


@dataclass(frozen=True)
class ProcessedMedia(EncodedMedia):
    _: KW_ONLY
    decoded: Decoded
    outputs: Mapping[str, Tensor]
    """The processor's own tensors, to compare with what it gives beside other items."""


@dataclass(frozen=True)
class ProcessedPart(MediaPart):
    layout: Processed
    _: KW_ONLY
    kind: str
    dialogue: Dialogue = field(repr=False)
    frames: Frames | None = None
    audio_channel: str | None = None
    markers: str = field(default="", repr=False)
    """The added tokens that its prompts were seen to hold."""
    unpadded: Mapping[str, tuple[int, ...]] = field(default_factory=dict, repr=False)
    """The shapes, without their `axis`, of the tensors that no trial item had to be padded for."""
    _joining: dict[object, bool] = field(default_factory=dict, repr=False, compare=False)
    _heard: dict[int, bool] = field(default_factory=dict, repr=False, compare=False)

    @property
    def budgets(self) -> tuple[str, ...]:
        return FRAME_BUDGETS if self.frames else ("audio_channel",) * (self.kind == "audio")

    @property
    def example_prompt(self) -> str:
        return self.markers

    def within(self, budgets: Budgets) -> Self:
        if self.kind == "audio":
            return replace(self, audio_channel=budgets.audio_channel or self.audio_channel)
        if not (self.frames and set(budgets.given()) & set(FRAME_BUDGETS)):
            return self
        frames, most = self.frames, self.frames.rule.max_frames
        if isinstance(frames.rule, ProcessorRule) or not frames.given.given():
            most = most if frames.exact else _MOST_FRAMES if budgets.fps else _USUAL_FRAMES
            frames = Frames(FrameRule.of("uniform", max_frames=most), exact=frames.exact)
        return replace(self, frames=frames.within(budgets)).with_fixed_frames()

    def with_fixed_frames(self) -> Self:
        """If all videos need as many, the layout says so, and other folders must agree."""
        if not (self.frames and self.frames.exact):
            return self
        return replace(
            self, layout=structs.replace(self.layout, frames=self.frames.rule.max_frames)
        )

    def describe(self) -> dict[str, Any]:
        settings = {name: value for name, value in super().describe().items() if name != "kind"}
        if self.frames and isinstance(self.frames.rule, ProcessorRule) and not self.frames.exact:
            del settings["min_frames"], settings["max_frames"]
        theirs = self.dialogue.processor.component(self.kind).to_json_string()
        return settings | {"processor": self.dialogue.digest(theirs)}

    def encode(self, media: Media, context: Context) -> ProcessedMedia:
        decoded, facts = self.decode(media, context)
        try:
            (block,), outputs = self.dialogue.blocks([decoded])
            if self.is_cut(decoded):
                context.notes.add("sound that the processor cuts short")
            return self.encoded(decoded, block, outputs, facts)
        except Unsupported as why:
            raise refused(name_of(media), why) from None

    def decode(self, media: Media, context: Context) -> tuple[Decoded, dict[str, Any]]:
        """Also gives fields of `MediaItem`."""
        if isinstance(media, Audio):
            media = with_channel(media, self.audio_channel, context.notes)
        return decode(media, context, self.dialogue.processor, self.frames)

    def encoded(
        self,
        decoded: Decoded,
        block: Replacement,
        outputs: Mapping[str, Any],
        facts: dict[str, Any],
    ) -> ProcessedMedia:
        tensors: dict[str, NDArray[Any]] = {}
        for name, values in outputs.items():
            if name not in self.layout.arguments or not isinstance(values, Tensor):
                raise Unsupported(f"gives {name} unlike for any trial item")
            tensors |= stored(name, values, self.layout.arguments[name])
        self._require_joinable(decoded, outputs)
        types = {name: (values.dtype.name, values.shape) for name, values in tensors.items()}
        if self.kind != "audio" and not any(self.layout.planes(types)):
            pixels = decoded.values
            tensors[THUMBNAIL] = _thumbnail(pixels if self.kind == "image" else pixels[0])
        return ProcessedMedia(
            *(block.prompt, block.runs, tensors, sum(block.runs), facts, block.positions),
            token_values=block.token_values,
            decoded=decoded,
            outputs=outputs,
        )

    def _require_joinable(self, decoded: Decoded, outputs: Mapping[str, Tensor]) -> None:
        """The first item of a new shape shows whether the processor pads as the collator will."""
        shapes = off_axis(outputs, self.layout.arguments)
        new = tuple((n, s) for n, s in shapes.items() if self.unpadded.get(n, s) != s)
        if new and new not in self._joining:
            trial = self.decode(trials(self.kind)[0], Context())[0]
            alone, self._joining[new] = [self.dialogue.in_rows(trial), outputs], False
            with suppress(Unsupported):
                whole = self.dialogue.beside(trial, decoded)
                found = (learn_argument(n, alone, whole, self.kind != "audio") for n, _ in new)
                known = (self.layout.arguments[name] for name, _ in new)
                self._joining[new] = all(
                    (a.axis, a.fill) == (b.axis, b.fill) for a, b in zip(found, known, strict=True)
                )
        if new and not self._joining[new]:
            raise Unsupported(f"gives {new[0][0]} of a shape that it cannot batch with others")

    def is_cut(self, decoded: Decoded) -> bool:
        """Whether the processor ignores the end of a sound that is so long."""
        if self.kind != "audio":
            return False
        rate = self.dialogue.processor.component("audio").sampling_rate
        seconds = math.ceil(len(decoded.values) / rate)
        known = [heard for n, heard in self._heard.items() if (n >= seconds) == heard]
        if seconds > _SURELY_HEARD and not known:
            noise = np.random.default_rng(0).uniform(-0.5, 0.5, seconds * rate).astype(np.float32)
            ending = np.concatenate([noise[: -rate // 2], noise[-rate // 2 :] / 2])
            one, other = (self.dialogue.in_rows(Decoded("audio", w)) for w in (noise, ending))
            known = [not all(torch.equal(values, other[name]) for name, values in one.items())]
            self._heard[seconds] = known[0]
        return seconds > _SURELY_HEARD and not known[0]


def _thumbnail(pixels: Pixels) -> Pixels:
    step = math.ceil(max(pixels.shape) / _THUMBNAIL_SIDE)
    return pixels[::step, ::step].copy()


def refused(name: str, why: Unsupported) -> BadSample:
    return BadSample("bad_media", f"for {name}, the model's processor {why}; remove or replace it")
