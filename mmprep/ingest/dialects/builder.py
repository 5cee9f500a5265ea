"""Building a sample from a record of any dialect."""

from collections.abc import Callable, Sequence
from typing import Any

from mmprep.errors import SettingsError
from mmprep.ingest.dialects.context import ParseContext
from mmprep.ingest.dialects.detect import RecordSchema, detect_schema, dialect_named
from mmprep.ingest.dialects.documents import read_caption
from mmprep.ingest.dialects.grounding import place_objects
from mmprep.ingest.dialects.media import name_of
from mmprep.ingest.dialects.templates import PromptDialect
from mmprep.ingest.fields import FieldPath, look_inside, parse_columns, plain_key
from mmprep.ingest.settings import IngestSettings
from mmprep.ingest.values import Fields, bad_record, brief, is_missing, json_value, kind_of
from mmprep.sample import Sample

_MOST_CACHED = 1000

FieldEditor = Callable[[dict[str, Any], Fields, ParseContext], None]
"""May change a record's fields before the dialect reads them."""


class SampleBuilder:
    def __init__(self, settings: IngestSettings) -> None:
        self.columns = parse_columns(settings.column)
        names = [name.strip() for names in settings.keep for name in names.split(",")]
        self.keep = {plain_key(name): name for name in names if name}
        self._only = dialect_named(settings.format) if settings.format is not None else None
        self._prompts: PromptDialect | None = None
        if settings.user or settings.assistant is not None:
            if settings.format not in (None, "text"):
                raise SettingsError("--user and --assistant replace the dialect; remove --format")
            self._prompts = PromptDialect(settings)
        self.lookups = self._prompts.lookups if self._prompts else []
        self._schemas: dict[object, RecordSchema] = {}
        self._extras: dict[str, tuple[str | None, str]] = {}

    def read(
        self, record: Any, sample: Sample, context: ParseContext, edit: FieldEditor | None
    ) -> None:
        """Gives `sample` the record's own id first, so that a reject can name it."""
        if type(record) is not dict:
            record = as_object(record)
        signature: object = tuple(record)
        empty: Sequence[str] = ()
        for value in record.values():
            if not value or value != value:
                empty = tuple(key for key, item in record.items() if is_missing(item))
                signature = signature, empty
                break
        if (schema := self._schemas.get(signature)) is None:
            if len(self._schemas) > _MOST_CACHED:
                self._schemas.clear()
            schema = self._schemas[signature] = self._schema(list(record), empty)

        fields = {field: record[key] for field, key in schema.keys}
        for field, paths in schema.paths:
            if not is_missing(value := _values_at(record, paths)):
                fields[field] = value
        if (value := fields.get("id")) is not None:
            sample.id = (value if type(value) is str else _id(value)) or sample.id
        if schema.dialect is None or (
            schema.needs_no_text and any(_may_be_text(record[key]) for key in schema.unused)
        ):
            raise bad_record(schema.problem)
        if schema.paths:
            _require_found(schema, fields)
        unused = schema.unused
        if schema.maybe_file and not kind_of(name_of(fields["file"])):
            del fields["file"]
            unused = [*unused, schema.maybe_file]
        if self._prompts:
            fields["record"] = record
        if edit and (schema.dialect.read is read_caption or "caption" in fields):
            edit(record, fields, context)
        elif edit:
            context.notes.add("no caption for --recaption to replace")
        schema.dialect.read(fields, sample, context)

        if schema.notes:
            context.notes |= schema.notes
        if unused or "extra" in fields:
            tagged = "objects" in unused and context.placeholders and not self._prompts
            if tagged and place_objects(record["objects"], sample, context):
                unused = [key for key in unused if key != "objects"]
            declared = fields.get("extra", {})
            extra = declared if type(declared) is dict else {"extra": declared}
            self._keep_unused({key: record[key] for key in unused} | extra, sample, context)

    def _schema(self, keys: list[str], empty: Sequence[str]) -> RecordSchema:
        if not self._prompts:
            return detect_schema(keys, empty, self.columns, self._only)
        schema = detect_schema(keys, empty, self.columns, self._only, self._prompts.dialect)
        return self._prompts.narrowed(schema, keys, self.columns, self.keep)

    def _keep_unused(self, unused: dict[str, Any], sample: Sample, context: ParseContext) -> None:
        has_media = context.references or any(sample.media())
        for key, value in unused.items():
            name, note = self._extras.get(key) or self._extra(key)
            if not has_media and (kind := _kind_of_media(value)):
                note += f", but it looks like media: try --column {kind}={key[:80]}"
            context.notes.add(note)
            if name is not None:
                sample.extra[name] = value if type(value) is str else json_value(value)

    def _extra(self, key: str) -> tuple[str | None, str]:
        """The name under which an unused key is kept, if it is, and the summary's words for it."""
        name = self.keep.get(plain_key(key)) if self.keep else key
        extra = name, f"unused field {brief(key)}, {'dropped' if name is None else 'kept as extra'}"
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


def _kind_of_media(value: Any) -> str | None:
    first = value[0] if isinstance(value, list) and value else value
    embedded = isinstance(first, bytes) or (isinstance(first, dict) and first.get("bytes"))
    return kind_of(name_of(first)[-500:]) or ("image" if embedded else None)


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
    return [item for items in lists for item in items if item is not None] or None


def _require_found(schema: RecordSchema, fields: Fields) -> None:
    for choice in schema.dialect.choices() if schema.dialect else ():
        if not fields.keys() & set(choice):
            raise bad_record(
                f"the record has nothing where --column looks for {choice[0]!r}; fill it in, or "
                "correct the flag"
            )
