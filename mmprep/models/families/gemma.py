"""Gemma 3, with one square for an image, and Gemma 4, with patches, video and sound."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from mmprep.chat.segments import Placeholder
from mmprep.errors import SettingsError
from mmprep.format.batching import PACKED, Batching, LayerMask
from mmprep.format.compact import Resize
from mmprep.format.layouts import MelFrames, PatchSequences
from mmprep.format.layouts.base import Comparison, PartSettings
from mmprep.format.meta import MediaItem
from mmprep.format.model import ModelInfo, TokenArray
from mmprep.media import faults
from mmprep.media.geometry import Size
from mmprep.media.source import name_of
from mmprep.media.video import VideoHeader
from mmprep.media.video.sampling import FrameRule
from mmprep.media.video.timeline import Timeline
from mmprep.models.budgets import Budgets
from mmprep.models.family import Checkpoint, Family, NoFastPath, tile_comparisons
from mmprep.models.parts.base import Context, EncodedMedia, MediaPart
from mmprep.models.parts.frames import Frames
from mmprep.models.parts.markup import Markup
from mmprep.models.parts.planned import ImagePart, StepsByTensor, VideoPart
from mmprep.models.parts.spectrograms import GemmaSpectrogram
from mmprep.models.parts.tiles import TiledImage, tiles_for
from mmprep.models.processors import mel_filters, normalisation, resampling, set_sampling, square
from mmprep.models.settings import ModelSettings
from mmprep.sample import Video
from mmprep.settings import flag

_TOKEN_BUDGETS = (70, 140, 280, 560, 1120)
"""Those that Gemma 4 was trained with."""
_SOUND_SAMPLES = 480_000
_PLAIN_SOUND = {"dither": 0, "preemphasis": 0, "input_scale_factor": 1, "padding_value": 0}


def _token_types(
    types: Mapping[str, int], ids: NDArray[Any], media: Sequence[MediaItem], _: object
) -> NDArray[Any]:
    values = np.zeros(len(ids), np.int32)
    for item in media:
        for _, start, length in item.spans:
            values[start : start + length] = types[item.kind]
    return values


def _masks(config: Any, everywhere: bool) -> Batching:
    """transformers gives every packed document the image blocks of a row's first."""
    window = config.text_config.sliding_window
    masks = {
        "full_attention": LayerMask(blocks=everywhere),
        "sliding_attention": LayerMask(window, blocks=True),
    }
    return Batching(causal=False, masks=masks)


def _gemma3(checkpoint: Checkpoint) -> dict[str, MediaPart]:
    processor, tokenizer = checkpoint.processor, checkpoint.tokenizer
    if processor._merge_kwargs()["images_kwargs"].get("do_pan_and_scan"):
        raise NoFastPath
    tile = square(processor.image_processor, checkpoint.config.vision_config.patch_size)
    filler, start, end = tokenizer.image_token, tokenizer.boi_token, tokenizer.eoi_token
    image = TiledImage(
        Placeholder(start, holds=(filler, start, end)),
        tiles_for(tile, processor.image_seq_length, form="flat"),
        squares=(tile,),
        markup=Markup(filler, f"\n\n{start}", f"{end}\n\n"),
    )
    return {"image": image}


def _check_gemma3(info: ModelInfo, config: Any) -> Iterator[Comparison]:
    return tile_comparisons(info, config, lambda *_: getattr(config, "mm_tokens_per_image", None))


def pooled_size(size: Size, step: int, tokens: int) -> Size:
    """The largest at its aspect ratio, in whole `step`s, with at most so many squares of that side.

    >>> pooled_size((480, 640), 48, 280), pooled_size((10, 9000), 48, 70)
    ((672, 912), (48, 3360))
    """
    factor = math.sqrt(tokens * step**2 / (size[0] * size[1]))
    rows, columns = (math.floor(factor * side / step) for side in size)
    if not (rows and columns):
        long = min(max(size) // min(size), tokens)
        rows, columns = (long, 1) if rows else (1, long)
    return rows * step, columns * step


@dataclass(frozen=True)
class _Pooled(MediaPart):
    layout: PatchSequences
    _: KW_ONLY
    markup: Markup
    max_tokens: int
    resample: str
    budget: ClassVar[str]

    @property
    def budgets(self) -> tuple[str, ...]:
        return (self.budget,)

    @property
    def _step(self) -> int:
        return self.layout.patch_size * self.layout.pooling

    def within(self, budgets: Budgets) -> Self:
        if not (pixels := getattr(budgets, self.budget)):
            return self
        if not (fitting := [n for n in _TOKEN_BUDGETS if n * self._step**2 <= pixels]):
            least = _TOKEN_BUDGETS[0] * self._step**2
            raise SettingsError(f"{flag(self.budget)} {pixels} is too few; give at least {least}")
        return replace(self, max_tokens=fitting[-1])

    def _planned(self, size: Size, prompt: str, frames: int) -> EncodedMedia:
        size = pooled_size(size, self._step, self.max_tokens)
        return EncodedMedia(
            prompt,
            runs=[size[0] * size[1] // self._step**2] * frames,
            tensors={},
            cost=frames * self.max_tokens * self.layout.pooling**2,
            facts={},
            plan={"pixels": [(Resize(size, self.resample),)]},
            shapes={"pixels": (frames, *size, 3)},
        )


@dataclass(frozen=True)
class PooledImage(_Pooled, ImagePart):
    budget = "max_pixels"

    def plan(self, size: Size, name: str, context: Context) -> EncodedMedia:
        return self._planned(size, self.markup.prompt(1), 1)


@dataclass(frozen=True)
class _EachFrameOnce(FrameRule):
    """The processor refuses a video that has fewer frames than it wants."""

    def choose(self, timeline: Timeline, draw: random.Random) -> list[int]:
        return sorted(set(super().choose(timeline, draw)))


@dataclass(frozen=True, kw_only=True)
class PooledVideo(_Pooled, VideoPart):
    frames: Frames
    budget = "video_max_pixels"

    @property
    def budgets(self) -> tuple[str, ...]:
        return (self.budget, *self.frames.budgets)

    def within(self, budgets: Budgets) -> Self:
        return replace(super().within(budgets), frames=self.frames.within(budgets))

    def plan(self, video: Video, header: VideoHeader, context: Context) -> EncodedMedia:
        times = [divmod(int(header.timeline.prompt_seconds(n)), 60) for n in header.indices]
        prompt = " ".join(f"{m:02d}:{s:02d} {self.markup.prompt(1)}" for m, s in times)
        planned = self._planned(header.source_size, prompt, len(times))
        faults.require_storable(name_of(video), *planned.shapes["pixels"][:3])
        return planned

    def steps(
        self, size: Size, video: Video, header: VideoHeader, context: Context
    ) -> StepsByTensor:
        size = pooled_size(header.source_size, self._step, self.max_tokens)
        return {"pixels": [(Resize(size, self.resample),)]}


def _gemma4(checkpoint: Checkpoint) -> dict[str, MediaPart]:
    processor, config = checkpoint.processor, checkpoint.config

    def pooled(kind: str, *keys: str) -> dict[str, Any]:
        source = getattr(processor, f"{kind}_processor")
        markup = Markup(
            getattr(processor, f"{kind}_token"), processor.boi_token, processor.eoi_token
        )
        sizes = source.patch_size, source.pooling_kernel_size
        return {
            "placeholder": markup.placeholder(),
            "layout": PatchSequences(0, keys[0], normalisation(source), *sizes, *keys[1:]),
            "markup": markup,
            "max_tokens": source.max_soft_tokens,
            "resample": resampling(source),
        }

    videos = processor.video_processor
    if videos.fps:
        raise NoFastPath
    parts: dict[str, MediaPart] = {
        "image": PooledImage(**pooled("image", "pixel_values", "image_position_ids")),
        "video": PooledVideo(
            **pooled("video", "pixel_values_videos", "video_position_ids", "num_frames_per_video"),
            frames=Frames(_EachFrameOnce.of("onevision", max_frames=videos.num_frames)),
        ),
    }
    return parts | {"audio": _sound(processor)} if config.audio_config else parts


def _sound(processor: Any) -> GemmaSpectrogram:
    extractor = processor.feature_extractor
    scaled = extractor.per_bin_mean is not None or extractor.per_bin_stddev is not None
    if scaled or any(getattr(extractor, name) != value for name, value in _PLAIN_SOUND.items()):
        raise NoFastPath
    markup = Markup(processor.audio_token, processor.boa_token, processor.eoa_token)
    mask = "input_features_mask", "bool"
    return GemmaSpectrogram(
        markup.placeholder(),
        MelFrames(0, "input_features", extractor.feature_size, *mask, 4, frames_first=True),
        prompt=markup.prompt(1),
        rate=extractor.sampling_rate,
        hop=extractor.hop_length,
        filters=mel_filters(extractor),
        longest=_SOUND_SAMPLES,
        frame=extractor.frame_length,
        floor=float(extractor.mel_floor),
    )


def _size_arguments(kind: str, settings: PartSettings) -> dict[str, Any]:
    return {"max_soft_tokens": settings["max_tokens"]}


def _export(info: ModelInfo, settings: ModelSettings, processor: Any) -> list[str]:
    video = info.processor["video"]
    return set_sampling(processor.video_processor, video, "onevision", max_frames="num_frames")


def _batching4(config: Any) -> Batching:
    bidirectional = config.text_config.use_bidirectional_attention == "vision"
    return _masks(config, everywhere=False) if bidirectional else PACKED


GEMMA3 = Family(
    "gemma3",
    ("gemma3",),
    _gemma3,
    token_arrays={TokenArray("token_type_ids", dummy=1): partial(_token_types, {"image": 1})},
    check=_check_gemma3,
    batching=partial(_masks, everywhere=True),
)
GEMMA4 = Family(
    "gemma4",
    ("gemma4",),
    _gemma4,
    token_arrays={
        TokenArray("mm_token_type_ids"): partial(_token_types, {"image": 1, "video": 2, "audio": 3})
    },
    size_arguments=_size_arguments,
    export=_export,
    batching=_batching4,
)
