"""Resizing, padding and tiling pixels, exactly as the references do.

Encoding and the loader both carry out planned steps here, so they cannot differ.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mmprep.format.compact import Centre, Resize, Steps
from mmprep.media.geometry import Size

Pixels = NDArray[np.uint8]

PILLOW_BICUBIC = "pillow-bicubic"
"""The filter of code that resizes PIL images. transformers' differs from it by up to 10 levels."""


def size_of(image: Pixels) -> Size:
    return image.shape[0], image.shape[1]


def resize(image: Pixels, size: Size, resample: str) -> Pixels:
    """[H, W, 3] to `size`. Channels-last uint8 is torch's fast path."""
    if image.shape[:2] == size:
        return image
    if resample == PILLOW_BICUBIC:
        return np.asarray(Image.fromarray(image).resize(size[::-1], Image.Resampling.BICUBIC))
    import torch  # It takes seconds, and the compact store's workers can do without.

    # Batching before permuting leaves the strides by which torch recognises channels-last.
    batch = (
        torch.from_numpy(np.require(image, requirements=["C", "W"]))
        .unsqueeze(0)
        .permute(0, 3, 1, 2)
    )
    resized = torch.nn.functional.interpolate(batch, size, mode=resample, antialias=True)
    return resized.permute(0, 2, 3, 1)[0].numpy()


def centred(image: Pixels, size: Size, fill: tuple[int, ...] = (0, 0, 0)) -> Pixels:
    """The image in the middle of a canvas, padded or cropped. An odd pixel goes after it."""
    if image.shape[:2] == size:
        return image
    canvas = np.empty((*size, 3), np.uint8)
    canvas[0] = fill
    canvas[1:] = canvas[0]  # Whole rows copy much faster than single pixels.
    height, width = map(min, size, image.shape)

    def middle(pixels: Pixels) -> Pixels:
        top, left = (pixels.shape[0] - height) // 2, (pixels.shape[1] - width) // 2
        return pixels[top : top + height, left : left + width]

    middle(canvas)[...] = middle(image)
    return canvas


def _cut_into(tiles: Pixels, pictures: Iterable[Pixels]) -> int:
    """Fill the first of [N, H, W, C] from each canvas in turn, row by row. Returns how many."""
    (_, height, width, channels), done = tiles.shape, 0
    for canvas in pictures:
        cells = canvas.reshape(-1, height, canvas.shape[1] // width, width, 3)
        cells = cells.swapaxes(1, 2)[..., :channels]
        count = cells.shape[0] * cells.shape[1]
        tiles[done : done + count].reshape(cells.shape)[...] = cells
        done += count
    return done


def canvases(image: Pixels, plans: Sequence[Steps]) -> list[Pixels]:
    """One for each plan. First steps that several share are taken once."""
    made: dict[Steps, Pixels] = {(): image}
    for steps in plans:
        for count, step in enumerate(steps, 1):
            if steps[:count] in made:
                continue
            before = made[steps[: count - 1]]
            if isinstance(step, Resize):
                made[steps[:count]] = resize(before, step.size, step.resample)
            elif isinstance(step, Centre):
                made[steps[:count]] = centred(before, step.size, step.fill)
            else:
                made[steps[:count]] = before[..., ::-1]
    return [made[steps] for steps in plans]


def canvas(image: Pixels, steps: Steps) -> Pixels:
    return canvases(image, [steps])[0]


def render(
    frames: Iterable[Pixels],
    shapes: Mapping[str, tuple[int, ...]],
    steps: Callable[[Size], Mapping[str, Sequence[Steps]]],
) -> dict[str, NDArray[Any]]:
    """Tensors of these shapes, filled frame by frame, so that memory follows what is kept.

    Given a frame's size, `steps` has for each tensor the canvases that are cut into it.
    """
    tensors, filled = dict[str, Pixels](), dict.fromkeys(shapes, 0)
    for frame in frames:
        plans = steps(size_of(frame))
        for name, shape in shapes.items():
            if filled[name] == shape[0]:
                continue
            made = canvases(frame, plans[name])
            if shape == (1, *made[0].shape):  # A lone canvas needs no copy.
                tensors[name], filled[name] = made[0][None], 1
                continue
            if name not in tensors:
                tensors[name] = np.empty(shape, np.uint8)
            filled[name] += _cut_into(tensors[name][filled[name] :], made)
    assert all(filled[name] == shape[0] for name, shape in shapes.items())
    return dict(tensors)
