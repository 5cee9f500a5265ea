"""What holds for one pack or one encoded sample, and for each document in it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmprep.format import generation
from mmprep.format.compact import ORIGINAL
from mmprep.format.layouts import Misshapen
from mmprep.format.layouts.base import NO_PLACEHOLDER
from mmprep.format.manifest import LOSS_WEIGHTS, EncodeManifest, PackManifest
from mmprep.format.meta import DECODED, IGNORE, Document, MediaItem, Meta, vision_patches
from mmprep.format.model import ModelInfo, TokenArray
from mmprep.format.roles import PROMPT
from mmprep.settings import flag
from mmprep.verify.walk import Arrays


def describe(document: Document) -> str:
    role = f", {document.role}" if document.role else ""
    return f"id {document.id}{role}, {document.source}:{document.record}"


def encoded_problems(meta: Meta, arrays: Arrays, manifest: EncodeManifest) -> Iterator[str]:
    length = arrays["input_ids"].size if "input_ids" in arrays else 0
    if len(meta.documents) != 1 or not length:
        yield f"it has {len(meta.documents)} documents and {length} tokens"
    elif problems := _misshapen(arrays, _shapes(manifest.model.document_arrays, length)):
        yield from problems
    else:
        yield from _weight_problems(meta, manifest)
        yield from _each_document(meta, arrays, [length], [length], [manifest.model])


def pack_problems(meta: Meta, arrays: Arrays, manifest: PackManifest) -> Iterator[str]:
    size, count = manifest.seq_len, len(meta.documents)
    shapes = _shapes(manifest.model.row_arrays, size)
    shapes |= {"seqlens": (count,), "padded_seqlens": (count,)}
    if problems := _misshapen(arrays, shapes):
        yield from problems
        return
    yield from _limit_problems(meta, manifest)
    yield from _weight_problems(meta, manifest)
    if not is_paired(meta.documents):
        yield "the two documents of a pair do not lie side by side"
    lengths, padded = arrays["seqlens"].tolist(), arrays["padded_seqlens"].tolist()
    if manifest.align < 1 or any(room % manifest.align for room in padded):
        yield f"a padded length is no multiple of --align {manifest.align}"
    if sum(padded) != size:
        yield f"the padded lengths sum to {sum(padded)}, not to --seq-len {size}"
    elif not all(0 < length <= room for length, room in zip(lengths, padded, strict=True)):
        yield "a length is not from 1 to its padded length"
    else:
        tokens = {array.name: arrays[array.name] for array in manifest.model.row_arrays}
        models = [manifest.model, *(source.model for source in manifest.sources[1:])]
        yield from _each_document(meta, tokens, lengths, padded, models)


def is_paired(documents: Sequence[Document]) -> bool:
    """Whether each chosen document is followed by its rejected one, and only those are."""
    chosen = [(n + 1, d.group) for n, d in enumerate(documents) if d.role == "chosen"]
    return chosen == [(n, d.group) for n, d in enumerate(documents) if d.role == "rejected"]


def count_samples(documents: Sequence[Document]) -> int:
    return sum(document.role != "rejected" for document in documents)


def _shapes(arrays: Sequence[TokenArray], tokens: int) -> dict[str, tuple[int, ...]]:
    return {array.name: array.shape(tokens) for array in arrays}


def _misshapen(arrays: Arrays, shapes: dict[str, tuple[int, ...]]) -> list[str]:
    return [
        f"it has no {name}.npy of shape {list(shape)}"
        for name, shape in shapes.items()
        if name not in arrays or arrays[name].shape != shape
    ]


def _weight_problems(meta: Meta, manifest: EncodeManifest | PackManifest) -> Iterator[str]:
    if LOSS_WEIGHTS not in manifest.requires and any(d.is_weighted for d in meta.documents):
        yield f"it has loss weights, but the manifest does not require {LOSS_WEIGHTS}"


def _limit_problems(meta: Meta, manifest: PackManifest) -> Iterator[str]:
    taken = {
        "documents_per_pack": len(meta.documents),
        "media_per_pack": len(meta.media),
        "patches_per_pack": vision_patches(meta.media),
    }
    for name, amount in taken.items():
        if (most := manifest.settings.get(name)) and amount > most:
            yield f"{amount} exceed {flag(name)} {most}"
    if manifest.layout == "rows" and (samples := count_samples(meta.documents)) > 1:
        yield f"it has {samples} samples, but the layout is rows"


def _each_document(
    meta: Meta, tokens: Arrays, lengths: list[int], padded: list[int], models: list[ModelInfo]
) -> Iterator[str]:
    media = defaultdict(list)
    for number, item in enumerate(meta.media):
        media[item.block[0]].append((number, item))
    if list(media) != sorted(media) or not all(0 <= n < len(lengths) for n in media):
        yield "its media do not follow the order of its documents"
    for n, (document, end) in enumerate(zip(meta.documents, accumulate(padded), strict=True)):
        arrays = {name: values[..., end - padded[n] : end] for name, values in tokens.items()}
        for problem in document_problems(document, arrays, lengths[n], media[n], models):
            yield f"document {n} ({describe(document)}): {problem}"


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
    if document.role == PROMPT:
        yield from _first(targets, "a prompt has a target")
    elif not targets.any():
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
        # Where sound stands between frames, how the text goes on is the model's own matter.
        if model.mrope and not any(item.with_sound for _, item in media):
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
    inside = (item.spans or model.media[item.kind].token_id == NO_PLACEHOLDER) and all(
        owner == document and first <= start <= start + count <= first + size
        for owner, start, count in item.spans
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
        if tokens not in rows and layout.token_id != NO_PLACEHOLDER:
            yield f"has {tokens} placeholders, but its tensors give {rows[0]} features"


def _mrope_problems(positions: NDArray[Any], media: Numbered, model: ModelInfo) -> Iterator[str]:
    """Text, padding and each run's first token go on from the largest position so far."""
    cursor = np.append(0, np.maximum.accumulate(positions.max(axis=0))[:-1] + 1)
    expected = np.tile(cursor, (3, 1))
    for _, item in media:
        layout = model.media[item.kind]
        if not (grid := layout.merged_grid(item)):
            # Sound counts on as text does. How other pictures count is their layout's own matter.
            for _, start, size in item.spans if layout.holds == "pictures" else ():
                expected[:, start : start + size] = positions[:, start : start + size]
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
