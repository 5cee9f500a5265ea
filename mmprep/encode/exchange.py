"""A sample for a model that holds no chat: its item, any question, and the answer."""

from collections.abc import Sequence

import numpy as np

from mmprep.chat.tokenizer import Affixes
from mmprep.encode.media import SampleMedia, slots_in
from mmprep.encode.tokens import note_typed
from mmprep.errors import BadSample, SettingsError
from mmprep.format.encoded import EncodedDocument, with_members
from mmprep.format.meta import IGNORE, TurnSpans
from mmprep.format.roles import PROMPT
from mmprep.models.model import Model
from mmprep.sample import Box, Points, Sample, Text, Turn


def encode_exchange(
    sample: Sample,
    role: str | None,
    turns: Sequence[Turn],
    model: Model,
    media: SampleMedia,
    notes: set[str],
) -> EncodedDocument:
    exchange = model.exchange
    assert exchange
    if role == PROMPT:
        raise SettingsError(
            f"{model.info.name} holds no chat, so it has no prompts of their own; remove --targets "
            "none, and prompt_batches gives its inputs"
        )
    question, answer = _texts(turns, sample, model)
    ((number, context),) = media.contexts(turns).items()
    with media.decoding(number) as item:
        asked = exchange.ask(media.part(number), item, question, sample.extra, context)
    start = list(exchange.start_for(answer, asked.start))
    if not start and _runs_on(question, answer, asked.ids, model):
        answer = " " + answer
    said, typed = model.tokenizer.encode(answer, [(0, len(answer))], Affixes())
    note_typed(typed, model.tokenizer, notes)
    ids = np.array([*asked.ids, *start, *said.ids, *exchange.end], np.int64)
    prompt, content = len(asked.ids), len(asked.ids) + len(start)
    if exchange.longest and len(ids) - prompt - 1 > exchange.longest:
        raise BadSample(
            "too_long",
            f"its text takes {len(ids) - prompt - 1} tokens, and the decoder has "
            f"{exchange.longest} positions; divide the record",
        )

    labels = ids.copy()
    labels[: max(1, prompt + bool(start))] = IGNORE
    arrays = {"input_ids": ids, "labels": labels}
    for array in model.token_arrays:
        arrays[array.name] = np.full(len(ids), array.padding)
        arrays[array.name][:prompt] = asked.arrays[array.name]
    places = np.flatnonzero(ids[:prompt] == media.part(number).layout.token_id)
    runs = np.split(places, np.flatnonzero(np.diff(places, prepend=-2) > 1))[1:]
    block = (int(places[0]), int(places[-1] + 1 - places[0])) if runs else (0, 0)
    spans = [(0, int(run[0]), len(run)) for run in runs]
    items, tensors = with_members(
        [media.stored(number, asked.media, spans=spans, block=(0, *block))]
    )
    # The question has no `content`: the processor may have rewritten it, so no cut may touch it.
    stop = len(ids) - len(exchange.end)
    parts = [
        TurnSpans("user", (0, prompt), (prompt, 0), (prompt, 0)),
        TurnSpans(
            "assistant",
            (prompt, len(ids) - prompt),
            (content, stop - content),
            (stop, len(exchange.end)),
            turns[-1].weight,
        ),
    ]
    return EncodedDocument.of(sample, role, parts, arrays, items, tensors)


def _texts(turns: Sequence[Turn], sample: Sample, model: Model) -> tuple[str, str]:
    """The question, which a caption lacks, and the answer."""
    name, roles = model.info.name, [turn.role for turn in turns]
    counts = [len(slots_in(turn.content)) for turn in turns]
    plain = not sample.tools and not any(
        turn.tool_calls
        or turn.reasoning_content
        or any(isinstance(p, Box | Points) for p in turn.content)
        for turn in turns
    )
    if (roles, counts) not in ((["document"], [1]), (["user", "assistant"], [1, 0])) or not plain:
        raise BadSample(
            "template",
            f"{name} holds no chat: it takes one {' or '.join(model.media)} with its text, or with "
            "one question and its answer; divide the record",
        )
    *question, answer = (
        "".join(part.text for part in turn.content if isinstance(part, Text)) for turn in turns
    )
    for control in model.tokenizer.controls.values() if question else ():
        # The processor tokenises the question, and would take it for the token.
        if control in question[0] and control not in model.tokenizer.allowed:
            fix = f", or add --allow-token {control}" * (control in model.tokenizer.allowable)
            raise BadSample("template", f"its question holds {control}; remove it{fix}")
    # A newline only parted the placeholder from the text.
    return "".join(question).strip("\n"), answer


def _runs_on(question: str, answer: str, prompt: Sequence[int], model: Model) -> bool:
    """Whether the answer would touch the question's last word."""
    if not (question[-1:].strip() and answer[:1].strip()):
        return False
    last = model.tokenizer.decode(prompt[-1:]).strip().removeprefix("##").lower()
    return bool(last) and question.lower().endswith(last)
