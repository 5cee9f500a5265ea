"""Tiles, frames and spectrograms, rebuilt from what is stored: what the model will see."""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mmprep.errors import BadSample
from mmprep.format.compact import ORIGINAL
from mmprep.format.generation import FEATURES
from mmprep.format.layouts.base import HeatMap, Panel, ReadTensor, preview_frames
from mmprep.format.meta import DECODED, Mark, MediaItem
from mmprep.format.model import ModelInfo
from mmprep.inspect.html.figures import LARGE, SMALL, Figure, Gallery, shrunk
from mmprep.inspect.lookup import InspectedPack
from mmprep.inspect.transcript import describe_item

_HEAT = np.array([(4, 4, 24), (70, 18, 112), (176, 52, 122), (250, 134, 94), (252, 250, 190)])
_COLUMNS = 1200


def gallery(row: InspectedPack, item: MediaItem, model: ModelInfo) -> Gallery:
    title, made = describe_item(item), {}
    if item.encoding == ORIGINAL and item.recipe:
        from mmprep.media.compact import decode_original

        try:
            made = decode_original(
                row.read_tensor(item, ORIGINAL).tobytes(), item.recipe, item.kind
            )
        except BadSample as error:
            return Gallery(title, [], str(error))
    elif item.encoding != DECODED:
        return Gallery(title, [], f"The encoding {item.encoding} is unknown; upgrade mmprep.")

    def read(name: str, index: int | None) -> NDArray[Any]:
        if name in made:
            return made[name] if index is None else made[name][index]
        return row.read_tensor(item, name, index)

    if layout := model.media.get(item.kind):
        panels = layout.preview(item, read, model.processor.get(item.kind, {}))
    else:
        panels = [] if item.kind == FEATURES else preview_frames(item, read)
    figures = [_picture(p) if isinstance(p, Panel) else _heat_map(p) for p in panels]
    if not figures:
        return Gallery(title, [])
    figures[0].marks = [*(item.marks or ()), *_prompts(read, item, model)]
    frames = len(item.frame_indices or ()) if figures[0].role == "small" else 0
    note = f"{len(figures)} of {frames:,} frames." * (frames > len(figures))
    return Gallery(title, figures, note)


def _picture(panel: Panel) -> Figure:
    (rows, columns), longest = panel.grid, SMALL if panel.small else LARGE
    tiles = [shrunk(tile, max(longest // max(rows, columns), 1)) for tile in panel.tiles]
    width, height = tiles[0].size
    whole = Image.new("RGB", (columns * width, rows * height))
    for number, tile in enumerate(tiles):
        down, across = divmod(number, columns)
        whole.paste(tile, (across * width, down * height))
    figure = Figure.of(whole, panel.caption, "small" if panel.small else "main")
    figure.across, figure.down = ([n / count for n in range(1, count)] for count in (columns, rows))
    return figure


def _heat_map(panel: HeatMap) -> Figure:
    size = min(panel.values.shape[1], _COLUMNS), panel.values.shape[0]
    levels = np.asarray(
        Image.fromarray(panel.values.astype(np.float32)).resize(size, Image.Resampling.BOX)
    )
    heat = (levels - levels.min()) / (np.ptp(levels) or 1) * (len(_HEAT) - 1)
    colours = [np.interp(heat, range(len(_HEAT)), channel) for channel in _HEAT.T]
    image = Image.fromarray(np.stack(colours, axis=-1).astype(np.uint8))
    figure = Figure.of(image, panel.caption, "wide")
    figure.across = panel.boundaries
    return figure


def _prompts(read: ReadTensor, item: MediaItem, model: ModelInfo) -> list[Mark]:
    """Those of `--points`, which are stored in pixels of the upright original."""
    squares = model.processor.get(item.kind, {}).get("squares")
    if not ("points" in item.members and item.source_size and squares):
        return []
    from mmprep.models.parts.coordinates import Projection
    from mmprep.models.parts.squares import Square

    tiled = item.grid and all(item.grid)
    steps = () if tiled else msgspec.convert(squares[0], Square).steps(item.source_size, item.kind)
    view = Projection.of(item.source_size, steps)
    marks = [Mark(view.shares(tuple(box))) for box in read("boxes", None).tolist()]
    for x, y, on in read("points", None).tolist():
        if x or y or on:  # Rows of zeros only fill the tensor.
            marks.append(Mark(view.shares((x, y)), None if on else "off"))
    return marks
