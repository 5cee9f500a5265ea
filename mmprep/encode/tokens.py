"""From a rendering with placeholders to ids, labels and positions."""

import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmprep.chat.segments import MediaSlot, Segment, kind_of, text_of, unmarked
from mmprep.chat.spans import TurnRanges, segment_ranges
from mmprep.chat.tokenizer import CharRange, Tokenizer, Tokens
from mmprep.errors import BadSample, SettingsError
from mmprep.format.meta import IGNORE, Span, TurnSpans
from mmprep.format.model import TokenArray
from mmprep.models.model import Model, Renderer
from mmprep.models.parts.base import EncodedMedia
from mmprep.sample import Media, Text, Turn

_MOST_NAMED = 6


def with_prompts(
    segments: Sequence[Segment], encoded: Sequence[EncodedMedia], renderer: Renderer, model: Model
) -> list[Segment]:
    """With each placeholder replaced by its item's prompt. The items come in the same order."""

    def written(segment: Segment, media: Media, item: EncodedMedia) -> Segment:
        kind = kind_of(media, model.media)
        placeholder, text = model.media[kind].placeholder, item.prompt
        if placeholder.keeps_markers:
            text = segment.text.replace(placeholder.token, text)
        text = text.join(renderer.wrapper) if kind in ("image", "video") else text
        return replace(segment, text=text)

    items = iter(encoded)
    return [written(s, s.media, next(items)) if s.media else s for s in segments]


def tokenise(
    text: str, segments: Sequence[Segment], renderer: Renderer, model: Model, notes: set[str]
) -> tuple[Tokens, list[CharRange]]:
    """With one token for each run of media. Also gives each item's characters, markers included."""
    literal, blocks, sentinels = [], [], []
    for segment, extent in zip(segments, segment_ranges(segments), strict=True):
        if segment.media:
            blocks.append(extent)
            part = model.media[kind_of(segment.media, model.media)]
            if part.layout.token_id < 0:
                fillers = re.compile(re.escape(part.placeholder.filler)).finditer(text, *extent)
                sentinels += [(part.layout.token_id, *match.span()) for match in fillers]
        elif segment.turn is not None and segment.literal:
            literal.append(extent)
    tokens, typed = model.tokenizer.encode(text, literal, renderer.affixes, sentinels)
    if typed:
        note_typed(typed, model.tokenizer, notes)
    return tokens, blocks


def note_typed(typed: Collection[str], tokenizer: Tokenizer, notes: set[str]) -> None:
    """Name the control tokens that were kept as text, with the flag for those that can be live."""
    if fixed := sorted(token for token in typed if token not in tokenizer.allowable):
        notes.add(f"control token in the text, kept as text: {' '.join(fixed[:_MOST_NAMED])}")
    if free := sorted(token for token in typed if token in tokenizer.allowable):
        flags = " ".join(f"--allow-token {shlex.quote(token)}" for token in free[:_MOST_NAMED])
        more = " and so on, or --allow-token '*' for all" * (len(free) > _MOST_NAMED)
        notes.add(f"control token in the text, kept as text; if it is meant, add {flags}{more}")


def expanded(
    tokens: Tokens, encoded: Sequence[EncodedMedia], model: Model
) -> tuple[Tokens, list[list[Span]]]:
    """With each filler repeated to its run's length. Also gives each item's runs."""
    if not model.media:
        return tokens, []
    fillers = (tokens.ids == part.layout.token_id for part in model.media.values())
    (where,) = reduce(np.logical_or, fillers).nonzero()
    runs = [run for item in encoded for run in item.runs]
    if len(where) != len(runs):
        raise BadSample(
            "template",
            f"the rendering holds {len(where)} placeholder token(s) where the media need "
            f"{len(runs)}; give a template that writes one for each media part and no other",
        )
    if not runs:
        return tokens, [[] for _ in encoded]
    counts = np.ones(len(tokens), np.int64)
    counts[where] = runs
    starts = iter((counts.cumsum() - counts)[where].tolist())
    return tokens.repeat(counts), [[(next(starts), run) for run in item.runs] for item in encoded]


def after_media(page: Turn, segments: Sequence[Segment], tokens: Tokens) -> NDArray[np.bool_]:
    """The tokens of each text part that directly follows media, and the end marker after one.

    `page` is as the record gives it: the rendering joins adjacent texts.
    """
    parts: list[object] = [part for part in page.content if isinstance(part, Text | Media)]
    following = {
        slot.number: text
        for slot, text in pairwise(parts)
        if isinstance(slot, MediaSlot) and isinstance(text, Text)
    }
    target, ranges = np.zeros(len(tokens), bool), segment_ranges(segments)
    whole = text_of(segments)
    for segment, (_, start) in zip(segments, ranges, strict=True):
        text = following.get(segment.media.number) if isinstance(segment.media, MediaSlot) else None
        if text and text.text.strip():
            # The rendering may have put a newline first.
            end = whole.index(unmarked(text.text), start) + len(unmarked(text.text))
            first, stop = tokens.covering(start, end)
            target[first : None if text is parts[-1] else stop] = True
    if not target.any():
        raise BadSample(
            "no_target", "no text follows an image or other media; encode without --targets"
        )
    return target


def labels(
    tokens: Tokens, target: NDArray[np.bool_], blocks: Sequence[CharRange]
) -> NDArray[np.int64]:
    for block in blocks:
        target[slice(*tokens.covering(*block))] = False
    target[0] = False  # In a pack, the previous document would be predicting it.
    if not np.count_nonzero(target):
        raise BadSample("no_target", "the answer is only the first token; put a prompt before it")
    return np.where(target, tokens.ids, IGNORE)


def turn_spans(tokens: Tokens, turns: Sequence[TurnRanges]) -> list[TurnSpans]:
    ends = [tokens.covering(0, ranges.end)[1] for ranges in turns[:-1]] + [len(tokens)]
    return [
        TurnSpans(
            ranges.turn.role,
            span=(start, end - start),
            content=tokens.span(*ranges.content),
            end_marker=tokens.span(*ranges.end_marker),
            weight=ranges.turn.weight,
        )
        for ranges, start, end in zip(turns, [0, *ends[:-1]], ends, strict=True)
    ]


def mrope_positions(
    length: int, encoded: Sequence[EncodedMedia], runs: Sequence[Sequence[Span]]
) -> NDArray[np.int64]:
    """[3, length]: positions along time, height and width.

    Text and sound count on from the largest position so far, equally on all three axes.

    >>> image = EncodedMedia("", [2], {}, 0, {}, [np.array([[0, 0], [0, 0], [0, 1]])])
    >>> mrope_positions(4, [image], [[(1, 2)]]).tolist()
    [[0, 1, 1, 3], [0, 1, 1, 3], [0, 1, 2, 3]]
    """
    positions = np.empty((3, length), np.int64)
    token = cursor = 0
    for item, spans in zip(encoded, runs, strict=True):
        for (start, _), block in zip(spans, item.positions or (), strict=False):
            positions[:, token:start] = cursor + np.arange(start - token)
            cursor += start - token
            token = start + block.shape[1]
            positions[:, start:token] = cursor + block
            cursor += int(block.max()) + 1
    positions[:, token:] = cursor + np.arange(length - token)
    return positions


def family_array(array: TokenArray, values: NDArray[Any], length: int) -> NDArray[Any]:
    """Checked, since a mistake in another package would otherwise be stored without a word."""
    values = np.asarray(values)
    if values.shape != array.shape(length) or (values.astype(np.int32) != values).any():
        raise SettingsError(
            f"the family made {array.name} as {values.dtype} {list(values.shape)}, where whole "
            f"numbers of 32 bits and the shape {list(array.shape(length))} are needed; mend it"
        )
    return values


def require_embedded(ids: NDArray[np.int64], model: Model) -> None:
    """A tokenizer may end in tokens that its model has no embeddings for."""
    info = model.info
    if not info.embeddings or ids.max() < info.embeddings:
        return
    fine = {*info.added_tokens.values(), *(layout.token_id for layout in info.media.values())}
    if lacking := set(ids[ids >= info.embeddings].tolist()) - fine:
        token = model.tokenizer.decode([min(lacking)])
        raise BadSample(
            "bad_record", f"it holds {token}, which the model has no embedding for; remove it"
        )
