"""Building a sample from a record of any dialect."""

from collections.abc import Callable, Sequence
from typing import Any

from mmprep.errors import SettingsError
from mmprep.format.roles import GROUND_TRUTHS
from mmprep.ingest.dialects.context import ParseContext
from mmprep.ingest.dialects.detect import RecordSchema, detect_schema, dialect_named
from mmprep.ingest.dialects.documents import read_caption
from mmprep.ingest.dialects.grounding import place_objects
from mmprep.ingest.dialects.lhotse import flatten_cut
from mmprep.ingest.dialects.media import name_of
from mmprep.ingest.dialects.qualifiers import qualify
from mmprep.ingest.dialects.record_plan import RecordPlan, plan_record
from mmprep.ingest.dialects.templates import PromptDialect
from mmprep.ingest.dialects.timed import split_timed
from mmprep.ingest.dialects.unread import require_harmless, require_no_media
from mmprep.ingest.fields import OF_THE_ANSWER, parse_columns, parse_names
from mmprep.ingest.settings import IngestSettings
from mmprep.ingest.values import (
    Fields,
    bad_record,
    brief,
    is_missing,
    json_value,
    kind_of,
    suffix_of,
)
from mmprep.query.lookup import FieldPath, look_inside, plain_key
from mmprep.sample import Sample

_MOST_CACHED = 1000

FieldEditor = Callable[[dict[str, Any], Fields, ParseContext], None]
"""May change a record's fields before the dialect reads them."""


class SampleBuilder:
    def __init__(self, settings: IngestSettings) -> None:
        self.columns = parse_columns(settings.column)
        self.keep = parse_names(settings.keep)
        self._ignored = frozenset(parse_names(settings.ignore))
        self._only = dialect_named(settings.format) if settings.format is not None else None
        self._prompts: PromptDialect | None = None
        if settings.user or settings.assistant is not None:
            answered = self._only != "prompt"
            if settings.format not in (None, "text") and (answered or settings.assistant):
                raise SettingsError("--user and --assistant replace the dialect; remove --format")
            self._prompts = PromptDialect(settings, answered)
        self.lookups = self._prompts.lookups if self._prompts else []
        self._plans: dict[object, RecordPlan] = {}
        self._extras: dict[str, tuple[str | None, str]] = {}

    def read(
        self, record: Any, sample: Sample, context: ParseContext, edit: FieldEditor | None
    ) -> list[dict[str, Any]] | None:
        """Gives `sample` the record's own id first, so that a reject can name it.

        A row of timed captions is not read: the records that it stands for are returned.
        """
        if type(record) is not dict:
            record = as_object(record)
        signature: object = tuple(record)
        empty: Sequence[str] = ()
        for value in record.values():
            if not value or value != value:
                empty = tuple(key for key, item in record.items() if is_missing(item))
                signature = signature, empty
                break
        if (plan := self._plans.get(signature)) is None:
            if len(self._plans) > _MOST_CACHED:
                self._plans.clear()
            plan = self._plans[signature] = self._plan(list(record), empty)

        schema, context.ignored = plan.schema, self._ignored
        fields = {field: record[key] for field, key in schema.keys}
        for field, paths in schema.paths:
            if not is_missing(value := _values_at(record, paths)):
                fields[field] = value
        if (value := fields.get("id")) is not None:
            sample.id = (value if type(value) is str else _id(value)) or sample.id
        if plan.is_cut:
            named = {key: record[key] for key in record if key in plan.declared}
            return self.read(named | flatten_cut(record, context.notes), sample, context, edit)
        if plan.times and (pieces := split_timed(record, plan.times, self.columns, plan.declared)):
            if edit:
                raise bad_record("--recaption has one caption for a row, and this has timed ones")
            return pieces
        if schema.dialect is None or (schema.needs_no_text and _has_text(record, plan)):
            raise bad_record(schema.problem)
        if schema.paths:
            _require_found(schema, fields)
        unused = schema.unused
        if schema.maybe_file and not _is_media_file(fields["file"], schema):
            del fields["file"]
            unused = [*unused, schema.maybe_file]
        if self._prompts:
            fields["record"] = record
        for rewrite in plan.rewrites:
            rewrite(fields, context)
        if edit and (schema.dialect.read is read_caption or "caption" in fields):
            edit(record, fields, context)
        elif edit:
            context.notes.add("no caption for --recaption to replace")
        schema.dialect.read(fields, sample, context)

        if schema.notes:
            context.notes |= schema.notes
        if unused or plan.qualifiers:
            self._read_rest(record, unused, plan, sample, context)
        if (extra := fields.get("extra")) is not None:
            for key, value in extra.items() if type(extra) is dict else [("extra", extra)]:
                self._keep_unused(key, value, sample, context)
        return None

    def _plan(self, keys: list[str], empty: Sequence[str]) -> RecordPlan:
        given = self._prompts.dialect if self._prompts else None
        schema = detect_schema(keys, empty, self.columns, self._only, given, self._ignored)
        if self._prompts:
            schema = self._prompts.narrowed(schema, keys, self.columns, self.keep)
        shown = [lookup.name for lookup in self.lookups] if self._prompts else None
        return plan_record(schema, keys, self.columns, self._ignored, shown)

    def _qualify(
        self, record: dict[str, Any], plan: RecordPlan, sample: Sample, context: ParseContext
    ) -> list[str]:
        """Returns the keys that it has read whole."""
        given = {}
        for field, (key, steps) in plan.qualifiers:
            if not steps:
                given[field] = record[key]
            elif not is_missing(value := look_inside(record[key], steps)):
                given[field] = value
        qualify(given, plan.named, sample, context)
        return [key for field, (key, steps) in plan.qualifiers if not (steps or field in given)]

    def _read_rest(
        self,
        record: dict[str, Any],
        unused: list[str],
        plan: RecordPlan,
        sample: Sample,
        context: ParseContext,
    ) -> None:
        """Each key that the dialect has left is honoured, rejects the record, or is metadata."""
        tagged = "objects" in unused and context.placeholders and not self._prompts
        if tagged and place_objects(record["objects"], sample, context):
            unused = [key for key in unused if key != "objects"]
        doubtful = plan.suspects
        if plan.qualifiers and (read := self._qualify(record, plan, sample, context)):
            doubtful = [suspect for suspect in doubtful if suspect[0] not in read]
            unused = [
                k for k in unused if k not in read or (self.keep and plain_key(k) in self.keep)
            ]
        if doubtful:
            require_harmless(doubtful, record, sample)
        may_lack_media = not (context.references or self._only == "text" or any(sample.media()))
        for key in unused:
            if may_lack_media and key not in plan.declared:
                require_no_media(key, record[key])
            self._keep_unused(key, record[key], sample, context)

    def _keep_unused(self, key: str, value: Any, sample: Sample, context: ParseContext) -> None:
        name, note = self._extras.get(key) or self._extra(key)
        context.notes.add(note)
        if name is not None:
            sample.extra[name] = value if type(value) in (str, int) else json_value(value)

    def _extra(self, key: str) -> tuple[str | None, str]:
        """The name under which an unused key is kept, if it is, and the summary's words for it."""
        name = self.keep.get(plain_key(key)) if self.keep else key
        extra = name, f"unused field {brief(key)}, {'dropped' if name is None else 'kept as extra'}"
        if self._only == "prompt" and plain_key(key) in GROUND_TRUTHS:
            extra = key, f"ground truth {brief(key)}, kept as extra"
        if len(self._extras) < _MOST_CACHED:
            self._extras[key] = extra
        return extra


def as_object(record: Any) -> dict[str, Any]:
    if isinstance(record, dict):
        return record
    if isinstance(record, list):
        return {"messages": record}
    if isinstance(record, str):
        return {"text": record}
    raise bad_record(f"a record must be a JSON object, not {brief(record)}")


def _is_media_file(value: Any, schema: RecordSchema) -> bool:
    """In a chat, a document is its source unless the record says which page is shown."""
    if suffix_of(name := name_of(value)) == "pdf":
        return any(field.startswith("page") for field, _ in schema.qualifiers)
    return kind_of(name) is not None


def _has_text(record: dict[str, Any], plan: RecordPlan) -> bool:
    """Under a key that is neither read nor declared. A `label` may be a caption."""
    read = {key for field, (key, _) in plan.schema.qualifiers if field not in OF_THE_ANSWER}
    unknown = (key for key in plan.schema.unused if key not in read and key not in plan.declared)
    return any(_may_be_text(record[key]) for key in unknown)


def _may_be_text(value: Any) -> bool:
    return (
        any(map(str.isalpha, value)) if isinstance(value, str) else isinstance(value, list | dict)
    )


def _id(value: Any) -> str:
    if isinstance(value, list | dict):
        raise bad_record(f"'id' must be text or a number, not {brief(value)}")
    return value.hex() if isinstance(value, bytes) else str(value)


def _values_at(record: dict[str, Any], paths: list[FieldPath]) -> Any:
    values = [look_inside(record[key], steps) for key, steps in paths]
    if len(paths) == 1:
        return values[0]
    lists = (value if isinstance(value, list) else [value] for value in values)
    return [item for items in lists for item in items if not is_missing(item)] or None


def _require_found(schema: RecordSchema, fields: Fields) -> None:
    for choice in schema.dialect.choices() if schema.dialect else ():
        if not fields.keys() & set(choice):
            raise bad_record(
                f"the record has nothing where --column looks for {choice[0]!r}; fill it in, or "
                "correct the flag"
            )
