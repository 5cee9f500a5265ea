"""A sample's turns as its template gets them: with the dataset's system prompt and tools."""

import shlex
from collections.abc import Collection

from msgspec.structs import replace

from mmprep.chat.arrange import arranged, as_exchange
from mmprep.chat.tokenizer import Tokenizer
from mmprep.encode.record import with_turns
from mmprep.errors import BadSample
from mmprep.models.model import Model, Renderer
from mmprep.sample import Media, Sample, Text, Turn

_MOST_NAMED = 6


def without_system(sample: Sample, notes: set[str]) -> Sample:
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

    return with_turns(sample, kept)


def prepared(turns: list[Turn], model: Model) -> tuple[Renderer, list[Turn]]:
    """The form for these turns, and the turns as its template gets them."""
    settings, form = model.settings, model.document
    turns = [
        replace(t, content=[p for p in t.content if isinstance(p, Text | Media)]) for t in turns
    ]
    if settings.caption_as_answer and turns[0].role == "document":
        turns = as_exchange(turns[0])
    if turns[0].role != "document":
        if model.chat is None:
            raise BadSample("template", "--template none renders no conversation; name a template")
        form = model.chat
        if settings.system is not None and turns[0].role != "system":
            turns = [Turn("system", [Text(settings.system)]), *turns]
    return form, [arranged(turn, form.position, form.trim) for turn in turns]


def note_typed(typed: Collection[str], tokenizer: Tokenizer, notes: set[str]) -> None:
    """Name the control tokens that were kept as text, with the flag for those that can be live."""
    if fixed := sorted(token for token in typed if token not in tokenizer.allowable):
        notes.add(f"control token in the text, kept as text: {' '.join(fixed[:_MOST_NAMED])}")
    if free := sorted(token for token in typed if token in tokenizer.allowable):
        flags = " ".join(f"--allow-token {shlex.quote(token)}" for token in free[:_MOST_NAMED])
        more = " and so on" * (len(free) > _MOST_NAMED)
        notes.add(f"control token in the text, kept as text; if it is meant, add {flags}{more}")
