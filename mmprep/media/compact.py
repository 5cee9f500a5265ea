"""`--store compact`: keeping an item's original bytes, and making its tensors of them again."""

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
from msgspec.structs import asdict
from numpy.typing import NDArray

from mmprep.format.compact import (
    ORIGINAL,
    DecodePlan,
    DecodeRecipe,
    MelRecipe,
    PixelRecipe,
    TensorRecipe,
)
from mmprep.media.audio.decode import reads_plainly
from mmprep.media.audio.mel import mel_windows, read_wave
from mmprep.media.image import read_image
from mmprep.media.pages import extra_for
from mmprep.media.resize import Pixels, render
from mmprep.media.source import HeldAudio, HeldImage, HeldVideo, open_source
from mmprep.media.video import read_frames
from mmprep.media.video.listed import listed_frames
from mmprep.sample import Audio, Image, Media, Video

Tensors = dict[str, NDArray[Any]]
Shapes = Mapping[str, tuple[int, ...]]

_OVERHEAD = 4096
"""About what a recipe adds to `meta.json`."""
_MOST_HELD = 32 << 20
"""Bytes. Of a longer sound, decoding may need only the start."""


def held(media: Media) -> Media:
    """In memory if it is decoded whole anyway, so that keeping its bytes takes no second read."""
    is_whole_sound = isinstance(media, Audio) and not media.clip and reads_plainly(media)
    if not (isinstance(media, Image) or is_whole_sound):
        return media
    with open_source(media) as source:
        if source.seek(0, 2) > _MOST_HELD:
            return media
        source.seek(0)
        kind = HeldImage if isinstance(media, Image) else HeldAudio
        fields: dict[str, Any] = {**asdict(media), "path": source.name, "offset": None}
        return kind(**fields, data=source.read())


def keeps_original(image: Media, data: bytes, shapes: Shapes) -> bool:
    """Whether `compacted` will keep these bytes of an image, so that it needs no pixels."""
    return len(data) < sum(map(math.prod, shapes.values())) - _OVERHEAD and _is_plain(image, data)


def _is_plain(file: Media, data: bytes) -> bool:
    return not (getattr(file, "page", None) or extra_for(data))


def compacted(
    media: Media,
    tensors: Tensors,
    plan: DecodePlan,
    frames: list[int] | None,
    decoder: str,
    unmade: Shapes | None = None,
) -> tuple[Tensors, DecodeRecipe | None]:
    """The original bytes and their recipe where those are smaller. `frames` are a video's kept.

    What a loader of an earlier release would decode otherwise stays decoded. `unmade` has the
    shapes of any pixels that `tensors` lack, after `keeps_original`.
    """
    if isinstance(media, Audio) and not reads_plainly(media):
        return tensors, None
    made = ["mel"] if isinstance(plan, MelRecipe) else list(plan)
    shapes = {**(unmade or {}), **{name: tensor.shape for name, tensor in tensors.items()}}
    sizes = (tensors[name].nbytes if name in tensors else math.prod(shapes[name]) for name in made)
    files, numbers = [media], frames if isinstance(media, Video) and frames else [0]
    is_video = isinstance(media, Video)
    if isinstance(media, Video) and (listed := listed_frames(media)):
        keys = [(listed[number].path, listed[number].offset) for number in numbers]
        unique = {key: listed[number] for key, number in zip(keys, numbers, strict=True)}
        places = {key: place for place, key in enumerate(unique)}
        files, numbers, is_video = list(unique.values()), [places[key] for key in keys], False

    pieces, room = [], sum(sizes) - _OVERHEAD
    for file in files:
        with open_source(file) as source:
            if (room := room - source.seek(0, 2)) <= 0:
                return tensors, None
            source.seek(0)
            pieces.append(source.read())
        if not _is_plain(file, pieces[-1]):
            return tensors, None
    kept = {name: tensor for name, tensor in tensors.items() if name not in made}
    kept[ORIGINAL] = np.frombuffer(b"".join(pieces), np.uint8)
    if isinstance(plan, MelRecipe):
        return kept, plan
    outputs = {name: TensorRecipe(shapes[name], plan[name]) for name in made}
    ends = None if is_video else list(accumulate(map(len, pieces)))
    return kept, PixelRecipe(outputs, numbers, ends, decoder if is_video else "av")


def decode_original(data: bytes, recipe: DecodeRecipe, name: str) -> Tensors:
    if isinstance(recipe, MelRecipe):
        wave, _ = read_wave(HeldAudio(name, clip=recipe.clip, data=data), recipe, plain=True)
        return {"mel": mel_windows(wave, recipe, name)}

    def tensors(frames: Iterable[Pixels], _: int = 0) -> Tensors:
        shapes = {name: tensor.shape for name, tensor in recipe.outputs.items()}
        steps = {name: tensor.canvases for name, tensor in recipe.outputs.items()}
        return render(frames, shapes, lambda _: steps)

    if recipe.ends is None:
        video = HeldVideo(name, offset=0, data=data)
        return read_frames(video, lambda _: recipe.frames, tensors, recipe.decoder).pixels
    bounds = [0, *recipe.ends]

    @lru_cache(1)
    def image(number: int) -> Pixels:
        return read_image(HeldImage(name, data=data[bounds[number] : bounds[number + 1]]))

    return tensors(map(image, recipe.frames))
