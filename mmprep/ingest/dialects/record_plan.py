"""What to do with a record around its dialect. It follows from the keys and the flags alone."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from mmprep.ingest.dialects.context import ParseContext
from mmprep.ingest.dialects.detect import RecordSchema
from mmprep.ingest.dialects.documents import read_caption
from mmprep.ingest.dialects.lhotse import is_cut
from mmprep.ingest.dialects.media import items_of
from mmprep.ingest.dialects.unread import Suspect, suspects
from mmprep.ingest.fields import MEDIA_FIELDS, OF_THE_ANSWER, SPELLINGS, TAR_KEY, ColumnMap
from mmprep.ingest.values import Fields, bad_record, text_list
from mmprep.query.lookup import FieldPath, path_to, plain_key

Rewrite = Callable[[Fields, ParseContext], None]


@dataclass(frozen=True, slots=True)
class RecordPlan:
    schema: RecordSchema
    declared: frozenset[str]
    """The keys whose meaning a flag has stated."""
    suspects: list[Suspect]
    qualifiers: list[tuple[str, FieldPath]]
    named: frozenset[str]
    """Those of the qualifiers that are sure to be meant, by a flag or by their key."""
    is_cut: bool
    times: FieldPath | None
    """Where a row of captions may list their times."""
    rewrites: list[Rewrite]
    """For keys whose values mean more than those of their field's other keys."""


def plan_record(
    schema: RecordSchema,
    keys: Sequence[str],
    columns: ColumnMap,
    ignored: Collection[str],
    shown: Sequence[str] | None,
) -> RecordPlan:
    """`shown` are the names in the templates, if there are any."""
    # A conversation has no place for a mapped answer, which thus stays in doubt.
    mapped = {f: s for f, s in columns.items() if (f, schema.detected) != ("output", "messages")}
    declared = _declared(keys, mapped, ignored, shown or ())
    is_chat = schema.dialect and shown is None and schema.dialect.read is not read_caption
    # A caption has no answer to qualify, and times are read before the dialect.
    idle = {"timestamps"} if is_chat or shown is not None else set(OF_THE_ANSWER) - {*columns}
    qualifiers = [(field, path) for field, path in schema.qualifiers if field not in idle]
    tags = {f for f, (key, _) in qualifiers if f == "kto_tag" and plain_key(key) != "label"}
    return RecordPlan(
        schema,
        declared,
        suspects([key for key in schema.unused if key not in declared], schema.detected),
        qualifiers,
        frozenset(tags.union(columns)),
        is_cut(keys) and dict(schema.keys).keys().isdisjoint(MEDIA_FIELDS),
        None if is_chat else dict(schema.qualifiers).get("timestamps"),
        _rewrites(schema, columns),
    )


def _declared(
    keys: Sequence[str], columns: ColumnMap, ignored: Collection[str], shown: Sequence[str]
) -> frozenset[str]:
    names = [*shown, *(source for sources in columns.values() for source in sources)]
    declared = {path[0] for name in names if (path := path_to(name, keys))}
    replaced = {*ignored, *(key for field in columns for key in SPELLINGS[field])}
    if any(plain_key(key) in SPELLINGS["chosen"] for key in declared):  # To train on that alone.
        replaced.update(SPELLINGS["rejected"], ["rejected_response", "rejected_messages"])
    if TAR_KEY in keys and "status" in keys:
        replaced.add("clips")  # video2dataset has cut its videos to them.
    return frozenset(declared).union(key for key in keys if plain_key(key) in replaced)


def _rewrites(schema: RecordSchema, columns: ColumnMap) -> list[Rewrite]:
    taken = {field: plain_key(key) for field, key in schema.keys}
    rewrites: list[Rewrite] = []
    if taken.get("audio") == "audio_filepath" and "audio" not in columns:
        rewrites.append(_as_nemo)
    # A text without media may well be code or JSON.
    has_media = {*taken, *dict(schema.paths)} & {*MEDIA_FIELDS, "file", "url"}
    if "caption" in taken and (has_media or "cap" in taken["caption"]):
        rewrites.append(_with_caption_list)
    if taken.get("instruction") == "prompt" and taken.keys() <= _OF_TRL and not columns:
        if schema.detected == "alpaca" and taken.get("output") == "completion":
            rewrites.append(_require_answer)
        elif schema.detected == "preference":
            rewrites.append(_require_answers)
    return rewrites


_OF_TRL = {"id", "instruction", "output", "chosen", "rejected"}


def _continues(fields: Fields, *endings: str) -> bool:
    """TRL joins plain texts with nothing between them, so an ending brings its own space."""
    texts = (fields[field] for field in endings)
    return type(fields["instruction"]) is str and all(
        type(text) is str and text[0] == " " for text in texts
    )


def _require_answer(fields: Fields, context: ParseContext) -> None:
    if _continues(fields, "output"):
        raise bad_record(
            "the 'completion' begins with a space, so it continues its 'prompt' as one plain text, "
            "and mmprep cannot train on only a part of one; join them into 'text' to train on "
            "both, or add --format alpaca to make them a user's turn and its answer"
        )
    if type(prompt := fields["instruction"]) is str and not prompt.startswith("[{"):
        context.notes.add("plain prompt and completion, read as a user's turn and its answer")


def _require_answers(fields: Fields, context: ParseContext) -> None:
    if _continues(fields, "chosen", "rejected"):
        raise bad_record(
            "both sides begin with a space, so they continue their 'prompt' as plain text; begin "
            "each side with the prompt and remove it, or add --format preference to make it a "
            "user's turn"
        )


_LOCATOR = re.compile(r"\[audio\]|<\|audioplaceholder\|>")


def _as_nemo(fields: Fields, context: ParseContext) -> None:
    """A list is the channels of one recording, unless the prompt has a place for each file."""
    if context.placeholders and isinstance(prompt := fields.get("instruction"), str):
        fields["instruction"] = _LOCATOR.sub("<audio>", prompt)
    if len(files := items_of(fields["audio"])) > 1:
        fields["channels"] = files
        del fields["audio"]


def _with_caption_list(fields: Fields, context: ParseContext) -> None:
    if type(text := fields["caption"]) is str and text[0] == "[":
        fields["caption"] = text_list(text)
        if fields["caption"] is not text:
            context.notes.add("caption that spells a list, read as several captions")
