"""Making the tensors of an item that is stored as its original bytes."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmprep.format.compact import DecodeRecipe, MelRecipe, PixelRecipe
from mmprep.media.audio.mel import mel_windows, read_wave
from mmprep.media.image import read_image
from mmprep.media.resize import Pixels, canvases, cut_into
from mmprep.media.source import HeldAudio, HeldImage, HeldVideo
from mmprep.media.video import read_frames


def finish(data: bytes, recipe: DecodeRecipe, name: str) -> dict[str, NDArray[Any]]:
    if isinstance(recipe, MelRecipe):
        audio = HeldAudio(name, clip=recipe.clip, data=data)
        return {"mel": mel_windows(read_wave(audio, recipe)[0], audio, recipe)[0]}
    if recipe.ends is None:
        video = HeldVideo(name, offset=0, data=data)
        return read_frames(
            video, lambda _: recipe.frames, lambda own, _: _tensors(own, recipe), recipe.decoder
        ).pixels
    bounds = [0, *recipe.ends]

    @lru_cache(1)
    def image(number: int) -> Pixels:
        return read_image(HeldImage(name, data=data[bounds[number] : bounds[number + 1]]))

    return _tensors(map(image, recipe.frames), recipe)


def _tensors(frames: Iterator[Pixels], recipe: PixelRecipe) -> dict[str, NDArray[Any]]:
    tensors = {name: np.empty(own.shape, np.uint8) for name, own in recipe.outputs.items()}
    filled = dict.fromkeys(tensors, 0)
    for frame in frames:
        for name, tensor in tensors.items():
            if filled[name] < len(tensor):
                made = canvases(frame, recipe.outputs[name].canvases)
                filled[name] += cut_into(tensor[filled[name] :], made)
    assert all(filled[name] == len(tensor) for name, tensor in tensors.items())
    return dict(tensors)
