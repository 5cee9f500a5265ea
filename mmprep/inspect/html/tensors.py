"""Tiles, frames and spectrograms, rebuilt from what is stored: what the model will see."""

from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mmprep.errors import BadSample
from mmprep.format.compact import ORIGINAL
from mmprep.format.layouts import MelWindows, ModelInfo, Tiles
from mmprep.format.meta import DECODED, Mark, MediaItem
from mmprep.inspect.html.figures import FRAMES, LARGE, Figure, Gallery, evenly, shrunk
from mmprep.inspect.lookup import InspectedPack
from mmprep.inspect.transcript import describe_item

Read = Callable[[str, int | None], NDArray[Any]]
"""A tensor by its name, or one entry of its first axis."""
_HEAT = np.array([(4, 4, 24), (70, 18, 112), (176, 52, 122), (250, 134, 94), (252, 250, 190)])
_COLUMNS = 1200


def gallery(row: InspectedPack, item: MediaItem, model: ModelInfo) -> Gallery:
    title, made = describe_item(item), {}
    if item.encoding == ORIGINAL and item.recipe:
        from mmprep.media.compact import finish

        try:
            made = finish(row.tensor(item.members[ORIGINAL]).tobytes(), item.recipe, item.kind)
        except BadSample as error:
            return Gallery(title, [], str(error))
    elif item.encoding != DECODED:
        return Gallery(title, [], f"The encoding {item.encoding} is unknown; upgrade mmprep.")

    def read(name: str, index: int | None) -> NDArray[Any]:
        if name in made:
            return made[name] if index is None else made[name][index]
        return row.tensor(item.members[name], index)

    layout = model.media.get(item.kind)
    if isinstance(layout, MelWindows):
        return Gallery(title, [_spectrogram(read("mel", None), item, layout)])
    if item.kind == "features" or "pixels" not in {*item.members, *made}:
        return Gallery(title, [])
    count, note = item.shape("pixels")[0], ""
    if isinstance(layout, Tiles) and item.grid and all(item.grid):
        figures = _tiles(read, item, model.processor.get(item.kind, {}))
    elif count == 1:
        figures = [Figure.of(shrunk(read("pixels", 0), LARGE))]
    else:
        times = item.timestamps or []
        figures = [
            Figure.small(read("pixels", n), f"{times[n]:.2f} s" if n < len(times) else "")
            for n in evenly(count, FRAMES)
        ]
        note = f"{len(figures)} of {count:,} frames." * (count > len(figures))
    figures[0].marks = [*(item.marks or ()), *_prompts(read, item, model)]
    return Gallery(title, figures, note)


def _tiles(read: Read, item: MediaItem, settings: dict[str, Any]) -> list[Figure]:
    assert item.grid
    (rows, columns), count = item.grid, item.shape("pixels")[0]
    # LLaVA-OneVision puts its overview before the grid, and S2 its lower scales.
    first = count - rows * columns if settings.keys() & {"canvases", "scales"} else 0
    side = min(max(LARGE // max(rows, columns), 1), item.shape("pixels")[1])
    whole = Image.new("RGB", (columns * side, rows * side))
    for number in range(rows * columns):
        down, across = divmod(number, columns)
        whole.paste(shrunk(read("pixels", first + number), side), (across * side, down * side))
    figure = Figure.of(whole, f"{rows * columns} tiles" * (rows * columns > 1))
    figure.across, figure.down = ([n / own for n in range(1, own)] for own in (columns, rows))
    others = [n for n in range(count) if not first <= n < first + rows * columns]
    caption = "overview" if len(others) == 1 else "lower scale"
    return [figure, *(Figure.small(read("pixels", n), caption) for n in others[:FRAMES])]


def _prompts(read: Read, item: MediaItem, model: ModelInfo) -> list[Mark]:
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


def _spectrogram(mel: NDArray[Any], item: MediaItem, layout: MelWindows) -> Figure:
    valid = item.window_frames or [mel.shape[1]]
    windows = np.split(mel, np.cumsum([layout.stored_frames(n) for n in valid]), axis=1)
    levels = np.hstack([own[::-1, :n] for own, n in zip(windows, valid, strict=False)])
    size = min(levels.shape[1], _COLUMNS), levels.shape[0]
    levels = np.asarray(
        Image.fromarray(levels.astype(np.float32)).resize(size, Image.Resampling.BOX)
    )
    heat = (levels - levels.min()) / (np.ptp(levels) or 1) * (len(_HEAT) - 1)
    colours = [np.interp(heat, range(len(_HEAT)), channel) for channel in _HEAT.T]
    image = Image.fromarray(np.stack(colours, axis=-1).astype(np.uint8))
    figure = Figure.of(image, f"log-mel spectrogram, {len(valid)} window(s)", "wide")
    figure.across = (np.cumsum(valid[:-1]) / sum(valid)).tolist()
    return figure
