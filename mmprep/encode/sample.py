"""One sample and a model become token arrays, media tensors and the spans that tie them."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from mmprep.chat.segments import text_of, with_ours_apart
from mmprep.chat.spans import turn_ranges
from mmprep.chat.targets import find_targets
from mmprep.chat.template import DROPPED_REASONING
from mmprep.encode.conversation import (
    Conversation,
    adjusted,
    asking,
    conversations_of,
    prepared,
    require_encodable,
    unended,
)
from mmprep.encode.exchange import encode_exchange
from mmprep.encode.grounding import note_doubts, with_boxes_as_text
from mmprep.encode.media import SampleMedia, slots_in
from mmprep.encode.tokens import (
    after_media,
    expanded,
    family_array,
    labels,
    mrope_positions,
    require_embedded,
    tokenise,
    turn_spans,
    with_prompts,
)
from mmprep.errors import BadSample
from mmprep.format.encoded import EncodedDocument, with_members
from mmprep.format.meta import IGNORE, Mark
from mmprep.format.model import MROPE_POSITIONS
from mmprep.format.roles import PROMPT
from mmprep.media.cache import MediaCache
from mmprep.models.model import Model
from mmprep.sample import Media, Sample


def encode_sample(
    sample: Sample,
    model: Model,
    notes: set[str],
    seed: int = 0,
    compact: bool = False,
    cache: MediaCache | None = None,
) -> list[EncodedDocument]:
    """Mostly one document. Adds to `notes` what the summary should count."""
    sample = adjusted(sample, model.settings, notes)
    media = SampleMedia(sample, model, seed, notes, compact, cache)
    documents = [
        _encode_document(sample, conversation, model, media, notes)
        for conversation in conversations_of(media.numbered(sample), model.settings)
    ]
    if documents[0].meta.documents[0].answer is not None and model.settings.split_answers:
        notes.discard(DROPPED_REASONING)  # That of each answer is trained in its own document.
    items = [document.meta.media for document in documents[-2 if sample.chosen else -1 :]]
    if media.media and model.info.has_conflicts and (conflict := model.info.conflict(items)):
        raise BadSample(
            "unsupported_media",
            f"{model.info.name} cannot take {conflict} in one batch, which this record would need; "
            "use another model or remove the record",
        )
    documents[0].measures.extend(media.measures())
    return documents


def encode_media(
    sample: Sample,
    wanted: Callable[[Media], bool],
    model: Model,
    seed: int,
    compact: bool,
    cache: MediaCache,
) -> None:
    """Puts some of its items into the store, as far as they can be encoded by themselves."""
    sample = adjusted(sample, model.settings, set())
    media = SampleMedia(sample, model, seed, set(), compact, cache)
    conversations = conversations_of(media.numbered(sample), model.settings)
    for conversation in () if model.exchange else conversations:
        contexts = media.contexts(conversation.turns)
        for number, context in () if model.together and len(contexts) > 1 else contexts.items():
            if wanted(media.media[number]):
                with suppress(BadSample):  # Each sample that shows it is rejected in its turn.
                    media.encode(number, context)


def _encode_document(
    sample: Sample,
    conversation: Conversation,
    model: Model,
    media: SampleMedia,
    notes: set[str],
) -> EncodedDocument:
    # Of a pair, only the endings are targets. They follow some turns, or else a part of the text.
    (role, turns, shared, answer), continued = conversation, len(sample.continued_text())
    given = turns = [replace(turn, train=False) for turn in turns[:shared]] + turns[shared:]
    tools = sample.tools or model.tools
    require_encodable(turns, tools, model, notes)
    if model.exchange:
        return encode_exchange(sample, role, turns, model, media, notes)

    # Render the turns, with boxes as text and a placeholder for each item.
    contexts, marks = media.contexts(turns), dict[int, list[Mark]]()
    if model.boxes and any(context.prompts for context in contexts.values()):
        turns, marks = with_boxes_as_text(turns, contexts, media, model, notes)
    ending, page = len(turns) - shared, turns[0]
    renderer, turns = prepared(turns, model)
    notes.update(renderer.notes)
    tools = tools if renderer is model.chat else sample.tools
    if role == PROMPT:
        renderer = unended(renderer)
        segments = asking(renderer, turns, tools, notes)
    else:
        segments = renderer.template.render(turns, tools, notes)
    if marks:
        segments = with_ours_apart(segments)

    # Encode the media in the order of the rendering, and tokenise that.
    numbers = [slot.number for slot in slots_in(segment.media for segment in segments)]
    encoded = media.encode_all(numbers, [contexts[number] for number in numbers])
    if encoded:
        note_doubts(given, encoded, [contexts[number] for number in numbers], model, notes)
        segments = with_prompts(segments, encoded, renderer, model)
    text = text_of(segments)
    tokens, blocks = tokenise(text, segments, renderer, model, notes)
    tokens, runs = expanded(tokens, encoded, model)

    # Find the targets.
    ranges, rule = turn_ranges(text, segments, turns, renderer.framing), model.settings.targets
    target = find_targets(tokens, ranges, rule, renderer.original, renderer.anywhere)
    if rule == "after-media" and turns[0].role == "document":
        target &= after_media(page, segments, tokens)
    if shared and ending:
        context = [r.end for r in ranges if not any(r.turn is turn for turn in turns[-ending:])]
        target[: tokens.covering(*[max(context, default=0)] * 2)[0]] = False
    elif continued:
        target[: tokens.covering(*[ranges[0].content[0] + continued] * 2)[0]] = False

    arrays: dict[str, NDArray[Any]] = {
        "input_ids": tokens.ids,
        "labels": np.full(len(tokens), IGNORE)
        if role == PROMPT
        else labels(tokens, target, blocks),
    }
    require_embedded(tokens.ids, model)
    extents = [tokens.span(*block) for block in blocks]
    stored = [
        entry
        for number, item, spans, extent in zip(numbers, encoded, runs, extents, strict=True)
        for entry in media.placed(number, item, spans, extent, tokens.ids, marks.get(number))
    ]
    (items, tensors), spans = with_members(stored), turn_spans(tokens, ranges)
    if model.info.mrope and MROPE_POSITIONS not in model.token_arrays:
        arrays["mrope_position_ids"] = mrope_positions(len(tokens), encoded, runs)
    for array, build in model.token_arrays.items():
        values = arrays[array.name] = family_array(
            array, build(tokens.ids, items, spans), len(tokens)
        )
        for item, (start, length) in zip(encoded, extents, strict=True):
            for token, value in item.token_values.get(array.name, {}).items():
                values[start : start + length][tokens.ids[start : start + length] == token] = value
    return EncodedDocument.of(sample, role, spans, arrays, items, tensors, answer)
