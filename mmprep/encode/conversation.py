"""A sample's turns as its template gets them, and what can be refused of them without decoding."""

import dataclasses
import json
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from mmprep.chat.media_position import arranged, as_exchange
from mmprep.chat.segments import EXCHANGE, Segment, Tools
from mmprep.chat.targets import is_answer
from mmprep.chat.template import ChatTemplate
from mmprep.errors import BadSample
from mmprep.format.roles import PROMPT
from mmprep.models.budgets import with_source_rate
from mmprep.models.model import Model, Renderer
from mmprep.models.settings import ModelSettings
from mmprep.sample import Box, Image, Media, Part, Points, Sample, Text, Turn


def adjusted(sample: Sample, settings: ModelSettings, notes: set[str]) -> Sample:
    """With the settings applied that change what a sample holds."""
    sample = with_source_rate(sample)
    if settings.targets == "none":
        sample = _as_prompt(sample, notes)
    if settings.system_mode != "keep":
        sample = _without_system(sample, notes)
    if settings.page_images is not None:
        sample = _with_first_images(sample, settings.page_images, notes)
    if frames := settings.image_as_video:
        from mmprep.media.video import image_as_video  # Text needs no video decoder.

        sample = sample.with_parts(
            lambda part: image_as_video(part, frames) if isinstance(part, Image) else part
        )
    return sample


def _as_prompt(sample: Sample, notes: set[str]) -> Sample:
    asked = sample.as_prompt()
    if not asked.messages or asked.messages[-1].role not in ("user", "tool"):
        raise BadSample(
            "bad_record",
            "--targets none needs a conversation that asks for an answer; give it a user's turn, "
            "as with ingest --user",
        )
    if sample.messages[-1].role == "assistant" or sample.chosen:
        notes.add("last answer, taken off the prompt by --targets none")
    return asked


class Conversation(NamedTuple):
    """The turns of one of a sample's documents."""

    role: str | None
    turns: list[Turn]
    context: int = 0
    """So many of them, from the start, have no targets."""
    answer: int | None = None
    """If it is one of several that each end in an answer: which of the sample's, from 0."""


def conversations_of(sample: Sample, settings: ModelSettings) -> list[Conversation]:
    turns = sample.messages
    if settings.targets == "none":
        return [Conversation(PROMPT, turns, len(turns))]
    if sample.chosen is not None:
        context = 0 if sample.continued_text() else len(turns)
        return [Conversation(role, whole, context) for role, whole in sample.documents().items()]
    places = [place for place, turn in enumerate(turns) if turn.role == "assistant"]
    answers = [
        (n, p) for n, p in enumerate(places) if turns[p].train or turns[p].desirable is False
    ]
    # Beside an answer without a verdict, an undesirable one is only context.
    if answers and all(turns[place].desirable is not None for _, place in answers):
        return [
            Conversation(
                "desirable" if turns[place].desirable else "undesirable",
                [*turns[:place], replace(turns[place], train=True)],
                place,
                number,
            )
            for number, place in answers[-(settings.targets == "last") :]
        ]
    trained = [(number, place) for number, place in answers if turns[place].train]
    if settings.split_answers and trained:
        return [Conversation(None, turns[: p + 1], p, number) for number, p in trained]
    return [Conversation(None, turns)]


def _without_system(sample: Sample, notes: set[str]) -> Sample:
    def kept(turns: list[Turn]) -> list[Turn]:
        for turn in turns:
            if turn.role == "system":
                if not all(isinstance(part, Text) for part in turn.content):
                    raise BadSample(
                        "bad_record",
                        "--system-mode would drop the media or boxes of its system turn; "
                        "move them into a user's turn",
                    )
                notes.add("the record's own system prompt, dropped by --system-mode")
        return [turn for turn in turns if turn.role != "system"]

    return sample.with_turns(kept)


def prepared(turns: list[Turn], model: Model) -> tuple[Renderer, list[Turn]]:
    """The renderer for these turns, and the turns as its template gets them."""
    settings, renderer = model.settings, model.document
    turns = [
        replace(t, content=[p for p in t.content if isinstance(p, Text | Media)]) for t in turns
    ]
    if settings.caption_as_answer and turns[0].role == "document":
        turns = as_exchange(turns[0])
    if turns[0].role != "document":
        if model.chat is None:
            raise BadSample("template", "--template none renders no conversation; name a template")
        renderer = model.chat
        if settings.system is not None and turns[0].role != "system":
            turns = [Turn("system", [Text(settings.system)]), *turns]
    return renderer, [arranged(turn, renderer.position, renderer.trim) for turn in turns]


def unended(renderer: Renderer) -> Renderer:
    """Without the tokens with which the tokenizer ends a text."""
    return dataclasses.replace(renderer, affixes=dataclasses.replace(renderer.affixes, suffix=()))


def asking(renderer: Renderer, turns: list[Turn], tools: Tools, notes: set[str]) -> list[Segment]:
    """The rendering of a prompt, with what asks the model to answer."""
    template = renderer.template
    if isinstance(template, ChatTemplate) and "add_generation_prompt" in template.source:
        return template.render(turns, tools, notes, prompt=True)
    segments = template.render([*turns, EXCHANGE[1]], tools, notes)
    segments = segments[: [segment.turn for segment in segments].index(len(turns))]
    # A space before an answer is mostly part of the answer's first token.
    return [*segments[:-1], Segment(segments[-1].text.rstrip(" "))]


MAX_CHARACTERS = 2_000_000
"""Tokenising takes about 200 bytes of memory a character."""


def require_encodable(turns: Sequence[Turn], tools: Tools, model: Model, notes: set[str]) -> None:
    texts = [(t, part) for t in turns for part in t.content if isinstance(part, Text)]
    if any(part.alternatives for _, part in texts):
        notes.add("several captions, of which the first is used")
    answered = any(is_answer(turn) and part.text.strip() for turn, part in texts) or any(
        is_answer(turn) and (turn.tool_calls or turn.reasoning_content or _says_where(turn, model))
        for turn in turns
    )
    if not answered and model.settings.targets != "none":
        asks = turns[-1].role in ("user", "tool")
        fix = ", or --targets none if these are prompts for reinforcement learning" * asks
        raise BadSample("no_target", f"there is no answer to train on; add an assistant turn{fix}")
    if len(turns) > 1 and any(turn.role == "document" for turn in turns):
        raise BadSample("bad_record", "a document stands among other turns; give it its own record")
    # Templates spell these as they like, so a control token in them could not be kept as text.
    fields = [tools, *(field for t in turns for field in (t.tool_calls, t.name, t.tool_call_id))]
    markup = json.dumps(fields, ensure_ascii=False) if any(fields) else ""
    characters = len(markup) + sum(len(part.text) for _, part in texts)
    characters += sum(len(turn.reasoning_content or "") for turn in turns)
    if characters > MAX_CHARACTERS:
        raise BadSample(
            "too_large", f"{characters:,} characters exceed {MAX_CHARACTERS:,}; split the record"
        )
    for control in model.tokenizer.controls.values() if markup else ():
        if control in markup and control not in model.tokenizer.allowed:
            raise BadSample(
                "template", f"a tool's definition or call, or a name, holds {control}; remove it"
            )


def _says_where(turn: Turn, model: Model) -> bool:
    return bool(model.boxes) and any(isinstance(part, Box | Points) for part in turn.content)


def _with_first_images(sample: Sample, most: int, notes: set[str]) -> Sample:
    """A conversation stays as it is, since its questions are about its images."""
    if [turn.role for turn in sample.messages] != ["document"]:
        return sample
    (page,) = sample.messages
    dropped = [i for i, part in enumerate(page.content) if isinstance(part, Image)][most:]
    if not dropped:
        return sample
    if any(isinstance(part, Box | Points) for part in page.content):
        raise BadSample(
            "bad_record", "its boxes or points count images that --page-images drops; raise it"
        )
    notes.add(f"images after a document's first {most}, dropped" if most else "images, dropped")
    parts, gone = list[Part](), set(dropped)
    for place, part in enumerate(page.content):
        if place in gone:
            continue
        # The image stood in place of the space between two sentences.
        if place - 1 in gone and parts and _touch(parts[-1], part):
            parts.append(Text(" "))
        parts.append(part)
    return replace(sample, messages=[replace(page, content=parts)])


def _touch(before: Part, after: Part) -> bool:
    if not (isinstance(before, Text) and isinstance(after, Text)):
        return False
    return bool(before.text[-1:].strip() and after.text[:1].strip())
