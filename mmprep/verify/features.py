"""How many rows of features a model makes of a stored item, from the shapes of its tensors."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mmprep.format.compact import ORIGINAL, MelRecipe, PixelRecipe
from mmprep.format.layouts import Layout, MelWindows, ModelInfo, Patches, Tiles
from mmprep.format.meta import DECODED, MediaItem
from mmprep.media.geometry import unpadded_features


class _Misshapen(Exception):
    pass


def feature_problems(item: MediaItem, models: Sequence[ModelInfo]) -> Iterator[str]:
    """`models` are those of a mixture's inputs: one layout, but perhaps cut in several ways."""
    if item.encoding not in (DECODED, ORIGINAL):
        yield f"has the encoding {item.encoding!r}, unknown to this release"
        return
    layout, tokens = models[0].media[item.kind], sum(length for _, _, length in item.spans)
    try:
        rows = [_rows(item, layout, model.processor.get(item.kind, {})) for model in models]
    except _Misshapen as error:
        yield str(error)
    else:
        if tokens not in rows:
            yield f"has {tokens} placeholders, but its tensors give {rows[0]} features"


def _rows(item: MediaItem, layout: Layout, settings: Mapping[str, Any]) -> int:
    if isinstance(layout, Tiles):
        return _tiles(item, layout, settings)
    if isinstance(layout, Patches):
        return _patches(item, layout)
    return _windows(item, layout, settings.get("token_step", 1))


def tensors_of(item: MediaItem) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Types and shapes: of what is stored, and of the pictures that the loader makes of that."""
    made = item.recipe.outputs if isinstance(item.recipe, PixelRecipe) else {}
    stored = {name: (member.dtype, member.shape) for name, member in item.members.items()}
    return stored | {name: ("uint8", output.shape) for name, output in made.items()}


def _shape(item: MediaItem, name: str, dtype: str, *sizes: int | None) -> tuple[int, ...]:
    """A size of None may be any."""
    if name not in (tensors := tensors_of(item)):
        raise _Misshapen(f"has no tensor {name}")
    own, shape = tensors[name]
    fits = len(shape) == len(sizes) and all(
        size in (None, found) for size, found in zip(sizes, shape, strict=True)
    )
    if not fits or own != dtype:
        wanted = ", ".join("any" if size is None else str(size) for size in sizes)
        raise _Misshapen(
            f"has {name} of {own} {list(shape)}, but the model takes {dtype} [{wanted}]"
        )
    return shape


def _tiles(item: MediaItem, layout: Tiles, settings: Mapping[str, Any]) -> int:
    tiles = _shape(item, "pixels", "uint8", layout.frames, layout.size, layout.size, 3)[0]
    for tower in layout.towers:
        _shape(item, tower.member, "uint8", tiles, tower.size, tower.size, 3)
    each, (rows, columns) = layout.tokens_per_tile, (*(item.grid or ()), 0, 0)[:2]
    count = tiles * each
    if "scales" in settings:  # They are merged along the channels, at the size of the last.
        count = rows * columns * each
    elif "feature_tiles" in settings and tiles == 1:
        count = each + 1
    elif "feature_tiles" in settings:  # LLaVA-OneVision cuts the canvas's padding off again.
        side, size = math.isqrt(each), item.input_size or item.source_size
        if tiles != rows * columns + 1 or not size:
            raise _Misshapen(f"has {tiles} tiles for a grid of {item.grid} and a size of {size}")
        most = settings["feature_tiles"] * side**2
        rows, columns = unpadded_features(size, (rows * side, columns * side), most)
        count = each + rows * (columns + 1)
    return count + int(settings.get("extra_tokens", 0))


def _patches(item: MediaItem, layout: Patches) -> int:
    frames, height, width, _ = _shape(item, "pixels", "uint8", None, None, None, 3)
    side = layout.patch_size
    grid = -(-frames // layout.temporal_patch_size), height // side, width // side
    if height % (side * layout.merge_size) or width % (side * layout.merge_size):
        raise _Misshapen(f"is {width}x{height}, which is no whole number of merged patches")
    if (item.grid, item.cost) != (grid, math.prod(grid)):
        raise _Misshapen(f"has the grid {item.grid} and cost {item.cost}, but pixels for {grid}")
    return math.prod(grid) // layout.merge_size**2


def _windows(item: MediaItem, layout: MelWindows, step: int) -> int:
    valid = item.window_frames or []
    if not isinstance(item.recipe, MelRecipe):
        _shape(item, "mel", "float16", layout.bands, sum(map(layout.stored_frames, valid)))
    return sum(step * round((frames + 1) // 4 / step) for frames in valid)
