"""What holds for one document, whether it lies in a pack or by itself."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmprep.format import generation
from mmprep.format.compact import ORIGINAL
from mmprep.format.layouts import Misshapen
from mmprep.format.meta import DECODED, IGNORE, Document, MediaItem
from mmprep.format.model import ModelInfo
from mmprep.verify.walk import Arrays

Numbered = Sequence[tuple[int, MediaItem]]
"""A document's media, with their numbers in the pack."""


def document_problems(
    document: Document, tokens: Arrays, length: int, media: Numbered, models: Sequence[ModelInfo]
) -> Iterator[str]:
    """`tokens` include the padding, which begins at `length`."""
    model, ids, labels = models[0], tokens["input_ids"], tokens["labels"]
    targets = labels != IGNORE
    if targets[0]:
        yield "its first token is a target, which would be predicted across the boundary"
    yield from _first(targets[length:], "padding is a target", length)
    yield from _first(targets & (labels != ids), "a label is not its token")
    yield from _first(ids[length:] != model.pad_id, "padding is not the pad token", length)
    if (positions := tokens.get("position_ids")) is not None:
        wrong = positions != np.arange(len(ids))
        yield from _first(wrong, "positions do not restart and count on")
    for array in model.family_arrays:
        values, padding = tokens[array.name], array.padding
        if padding is None:
            padding = values[..., :length].max() + 1 + np.arange(len(ids) - length)
        wrong = np.atleast_2d(values[..., length:] != padding).sum(axis=0) > 0
        yield from _first(wrong, f"{array.name} is not padded as the model says", length)
    if model.generation:
        yield from _first(targets, "generation data has a target")
        yield from _generation_problems(media, model.generation)
        return
    if not targets.any():
        yield "it has no target"
    yield from _turn_problems(document, length)

    ids, expected, placed = ids[:length], np.zeros(length, bool), True
    for number, item in media:
        if problem := _misplaced(item, length, model):
            yield f"media {number} {problem}"
            placed = False
            continue
        token = model.media[item.kind].token_id
        for _, start, size in item.spans:
            run = slice(start, start + size)
            yield from _first(ids[run] != token, f"media {number} lacks a placeholder", start)
            yield from _first(expected[run], f"media {number} overlaps another", start)
            expected[run] = True
        _, start, size = item.block
        yield from _first(targets[start : start + size], f"media {number} is a target", start)
        yield from (f"media {number} {problem}" for problem in _feature_problems(item, models))
    starts = [item.block[1] for _, item in media]
    if starts != sorted(starts):
        yield "its media are not in token order"
    is_placeholder = np.zeros(length, bool)
    for layout in model.media.values():
        is_placeholder |= ids == layout.token_id
    unknown = ~is_placeholder & ((ids < 0) | (ids >= model.vocab_size))
    yield from _first(unknown, "an id is outside the vocabulary")
    if placed:
        yield from _first(is_placeholder & ~expected, "a placeholder has no media")
        if model.mrope:
            yield from _mrope_problems(tokens["mrope_position_ids"], media, model)


def _first(wrong: NDArray[Any], what: str, offset: int = 0) -> Iterator[str]:
    if wrong.any():
        yield f"{what} at token {offset + int(wrong.argmax())}"


def _turn_problems(document: Document, length: int) -> Iterator[str]:
    """Cuts go by these spans."""
    turns = document.turns
    edges = [0, *accumulate(turn.span[1] for turn in turns)]
    if edges != [*(turn.span[0] for turn in turns), length]:
        yield f"its turns do not follow each other over its {length} tokens"
    elif any(sum(span) > length for turn in turns for span in (turn.content, turn.end_marker)):
        yield "a turn's content or end marker lies outside it"


def _misplaced(item: MediaItem, length: int, model: ModelInfo) -> str | None:
    if item.kind not in model.media:
        return f"is {item.kind}, which the model does not take"
    document, first, size = item.block
    inside = item.spans and all(
        own == document and first <= start <= start + count <= first + size
        for own, start, count in item.spans
    )
    return None if inside and 0 <= first <= length - size else "has spans outside its document"


def _feature_problems(item: MediaItem, models: Sequence[ModelInfo]) -> Iterator[str]:
    """`models` are those of a mixture's inputs: one layout, but perhaps tiled in several ways."""
    if item.encoding not in (DECODED, ORIGINAL):
        yield f"has the encoding {item.encoding!r}, unknown to this release"
        return
    layout, tokens = models[0].media[item.kind], sum(length for _, _, length in item.spans)
    try:
        rows = [layout.feature_count(item, model.processor.get(item.kind, {})) for model in models]
    except Misshapen as error:
        yield str(error)
    else:
        if tokens not in rows:
            yield f"has {tokens} placeholders, but its tensors give {rows[0]} features"


def _mrope_problems(positions: NDArray[Any], media: Numbered, model: ModelInfo) -> Iterator[str]:
    """Text, padding and each run's first token go on from the largest position so far."""
    cursor = np.append(0, np.maximum.accumulate(positions.max(axis=0))[:-1] + 1)
    expected = np.tile(cursor, (3, 1))
    for _, item in media:
        if not (grid := model.media[item.kind].merged_grid(item)):
            continue
        rows, columns = grid
        for _, start, size in item.spans:
            run, place = slice(start, start + size), np.arange(size)
            if size:
                expected[1:, run] = cursor[start] + [place // columns % rows, place % columns]
                # How far time moves between frames is the model's own matter.
                times = positions[0, run][place - place % (rows * columns)]
                expected[0, run] = np.maximum.accumulate(np.maximum(times, cursor[start]))
                expected[0, start] = cursor[start]
    wrong = (positions != expected).any(axis=0)
    yield from _first(wrong, "M-RoPE positions do not restart and count on")


def _generation_problems(media: Numbered, info: generation.GenerationInfo) -> Iterator[str]:
    sizes = set()
    for number, item in media:
        shapes = {name: shape for name, (_, shape) in item.tensor_types().items()}
        if item.spans:
            yield f"media {number} has placeholders, which generation data does not"
        if item.kind == generation.FEATURES:
            continue
        if item.kind == generation.CAPTIONS:
            for n, encoder in enumerate(info.text_encoders):
                ids, lengths = shapes.get(f"ids-{n}", ()), shapes.get(f"lengths-{n}")
                if len(ids) != 2 or ids[:1] != lengths or ids[1] > encoder.length:
                    yield f"media {number} has no fitting captions for text encoder {n}"
            continue
        pixels, channels = shapes.get("pixels", ()), 1 if item.kind == generation.MASK else 3
        if pixels[3:] != (channels,):
            yield f"media {number}, a {item.kind}, is not [frames, height, width, {channels}]"
        sizes.add(pixels[1:3])
    if len(sizes) > 1:
        yield "its video and its conditions differ in size"
