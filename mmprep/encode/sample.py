"""One sample and a model become token arrays, media tensors and the spans that tie them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from mmprep.chat.segments import text_of, with_ours_apart
from mmprep.chat.spans import TurnRanges, segment_ranges, turn_ranges
from mmprep.chat.targets import find_targets
from mmprep.chat.tokenizer import Tokens
from mmprep.encode.checks import require_encodable
from mmprep.encode.conversation import note_typed, prepared, without_system
from mmprep.encode.grounding import note_doubts, with_places_as_text
from mmprep.encode.media import MediaEncoder, with_stills_as_videos
from mmprep.encode.pages import after_media, with_first_images
from mmprep.encode.placing import (
    Placed,
    expand,
    find_sentinels,
    media_items,
    position_blocks,
    write_prompts,
)
from mmprep.encode.positions import mrope_positions
from mmprep.encode.record import with_source_rate
from mmprep.errors import BadSample
from mmprep.format.manifest import digest
from mmprep.format.meta import IGNORE, Document, Mark, Meta, TurnSpans
from mmprep.format.records import ArrayMember, token_members
from mmprep.models.model import Model
from mmprep.sample import Sample, Turn


@dataclass(frozen=True)
class EncodedDocument:
    meta: Meta
    tokens: list[ArrayMember]
    tensors: list[ArrayMember]
    length: int
    targets: int


def encode_sample(
    sample: Sample, model: Model, notes: set[str], seed: int = 0, compact: bool = False
) -> list[EncodedDocument]:
    """One document, or both of a preference pair. Adds to `notes` what the summary should count."""
    sample = with_source_rate(sample)
    if model.settings.system_mode != "keep":
        sample = without_system(sample, notes)
    if model.settings.page_images is not None:
        sample = with_first_images(sample, model.settings.page_images, notes)
    if frames := model.settings.image_as_video:
        sample = with_stills_as_videos(sample, frames)
    encoder = MediaEncoder(sample, model, seed, notes, compact)
    return [
        _encode(sample, role, turns, model, encoder, notes)
        for role, turns in sample.documents().items()
    ]


def document_of(sample: Sample, role: str | None, turns: list[TurnSpans]) -> Document:
    group = digest([sample.source, sample.record]) if role else None
    return Document(sample.id, sample.source, sample.record, group, role, sample.extra, turns)


def _encode(
    sample: Sample,
    role: str | None,
    turns: list[Turn],
    model: Model,
    encoder: MediaEncoder,
    notes: set[str],
) -> EncodedDocument:
    shared = len(sample.messages) if role else 0  # Of a pair, only the endings are targets.
    turns = [replace(turn, train=False) for turn in turns[:shared]] + turns[shared:]
    tools = sample.tools or model.tools
    require_encodable(turns, tools, model, notes)
    contexts = encoder.contexts(turns)
    given, marks = turns, dict[int, list[Mark]]()
    if model.boxes and any(context.prompts for context in contexts.values()):
        turns, marks = with_places_as_text(turns, contexts, encoder, model, notes)
    ending, page = len(turns) - shared, turns[0]
    form, turns = prepared(turns, model)
    notes.update(form.notes)
    segments = form.template.render(turns, tools if form is model.chat else sample.tools, notes)
    if marks:
        segments = with_ours_apart(segments)
    media = [(s.media, contexts[id(s.media)]) for s in segments if s.media]
    encoded = [(encoder.encode(part, context), context) for part, context in media]
    if encoded:
        note_doubts(given, encoded, model, notes)
    placed = write_prompts(segments, [item for item, _ in encoded], form, model)

    text = text_of(segments)
    extents = zip(segments, segment_ranges(segments), strict=True)
    literal = [extent for s, extent in extents if s.turn is not None and s.literal and not s.media]
    sentinels = find_sentinels(text, placed, model)
    tokens, typed = model.tokenizer.encode(text, literal, form.affixes, sentinels)
    if typed:
        note_typed(typed, model.tokenizer, notes)
    tokens, run_starts = expand(tokens, placed, model)

    ranges = turn_ranges(text, segments, turns, form.framing)
    target = find_targets(tokens, ranges, model.settings.targets, form.original, form.anywhere)
    if model.settings.targets == "after-media" and turns[0].role == "document":
        target &= after_media(page, segments, tokens)
    if shared:
        context = [r.end for r in ranges if not any(r.turn is turn for turn in turns[-ending:])]
        target[: tokens.covering(*[max(context, default=0)] * 2)[0]] = False
    arrays: dict[str, NDArray[Any]] = {
        "input_ids": tokens.ids,
        "labels": _labels(tokens, target, placed),
    }
    if model.info.mrope:
        arrays["mrope_position_ids"] = mrope_positions(
            len(tokens), position_blocks(placed, run_starts)
        )

    members = token_members(arrays)
    items, tensors = media_items(tokens, placed, run_starts, marks, encoder)
    document = document_of(sample, role, _turn_spans(tokens, ranges))
    meta = Meta([document], items, {name: fresh.member for name, fresh in members.items()})
    targets = int(np.count_nonzero(arrays["labels"] != IGNORE))
    return EncodedDocument(meta, list(members.values()), tensors, len(tokens), targets)


def _labels(
    tokens: Tokens, target: NDArray[np.bool_], placed: Sequence[Placed]
) -> NDArray[np.int64]:
    for item in placed:
        target[slice(*tokens.covering(*item.block))] = False
    target[0] = False  # In a pack, the previous document would be predicting it.
    if not target.any():
        raise BadSample("no_target", "the answer is only the first token; put a prompt before it")
    return np.where(target, tokens.ids, IGNORE)


def _turn_spans(tokens: Tokens, turns: Sequence[TurnRanges]) -> list[TurnSpans]:
    ends = [tokens.covering(0, ranges.end)[1] for ranges in turns[:-1]] + [len(tokens)]
    return [
        TurnSpans(
            ranges.turn.role,
            span=(start, end - start),
            content=tokens.span(*ranges.content),
            end_marker=tokens.span(*ranges.end_marker),
        )
        for ranges, start, end in zip(turns, [0, *ends[:-1]], ends, strict=True)
    ]
