"""Choosing, for each item, between its decoded tensors and its original bytes."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmprep.format.compact import (
    ORIGINAL,
    DecodePlan,
    DecodeRecipe,
    MelRecipe,
    PixelRecipe,
    TensorRecipe,
)
from mmprep.format.meta import DECODED
from mmprep.format.records import ArrayMember, media_file
from mmprep.media.source import HeldAudio, HeldImage, open_source
from mmprep.sample import Audio, Image, Media, Video

_OVERHEAD = 4096
"""About what a recipe adds to `meta.json`."""
_MOST_HELD = 32 << 20
"""Bytes. Of a longer sound, decoding may need only the start."""


@dataclass(frozen=True)
class Stored:
    tensors: dict[str, NDArray[Any]]
    recipe: DecodeRecipe | None = None

    @property
    def encoding(self) -> str:
        return ORIGINAL if self.recipe else DECODED

    def members(self, number: int) -> dict[str, ArrayMember]:
        """For the document's item of this number."""
        return {
            name: ArrayMember.of(media_file(number, name), own)
            for name, own in self.tensors.items()
        }


def held(media: Media) -> Media:
    """In memory if it is decoded whole anyway, so that keeping its bytes takes no second read."""
    if not (isinstance(media, Image) or (isinstance(media, Audio) and not media.clip)):
        return media
    with open_source(media) as source:
        if source.seek(0, 2) > _MOST_HELD:
            return media
        source.seek(0)
        kind = HeldImage if isinstance(media, Image) else HeldAudio
        return kind(source.name, purpose=media.purpose, data=source.read())


def smallest(
    media: Media,
    tensors: dict[str, NDArray[Any]],
    plan: DecodePlan,
    frames: list[int] | None,
    decoder: str,
) -> Stored:
    """`frames` are a video's kept ones."""
    from mmprep.media.video.listed import listed_frames

    made = ["mel"] if isinstance(plan, MelRecipe) else list(plan)
    files, numbers = [media], frames if isinstance(media, Video) and frames else [0]
    is_video = isinstance(media, Video)
    if isinstance(media, Video) and (listed := listed_frames(media)):
        keys = [(listed[number].path, listed[number].offset) for number in numbers]
        unique = {key: listed[number] for key, number in zip(keys, numbers, strict=True)}
        places = {key: place for place, key in enumerate(unique)}
        files, numbers, is_video = list(unique.values()), [places[key] for key in keys], False

    pieces, room = [], sum(tensors[name].nbytes for name in made) - _OVERHEAD
    for file in files:
        with open_source(file) as source:
            if (room := room - source.seek(0, 2)) <= 0:
                return Stored(tensors)
            source.seek(0)
            pieces.append(source.read())
    kept = {name: tensor for name, tensor in tensors.items() if name not in made}
    kept[ORIGINAL] = np.frombuffer(b"".join(pieces), np.uint8)
    if isinstance(plan, MelRecipe):
        return Stored(kept, plan)
    outputs = {name: TensorRecipe(tensors[name].shape, plan[name]) for name in made}
    ends = None if is_video else list(accumulate(map(len, pieces)))
    return Stored(kept, PixelRecipe(outputs, numbers, ends, decoder if is_video else "av"))
