"""--user and --assistant: templates that write any row as one question and its answer.

A column's value is only ever text or a box, and never a placeholder.
"""

import hashlib
import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from string import Formatter, ascii_uppercase
from typing import Any

from mmprep.errors import BadSample, SettingsError
from mmprep.ingest.dialects.chats import add_record_fields, question_of
from mmprep.ingest.dialects.context import ParseContext
from mmprep.ingest.dialects.detect import Dialect, RecordSchema
from mmprep.ingest.dialects.grounding import add_text, read_box, read_points
from mmprep.ingest.dialects.media import ListedMedia, listed_media, split_placeholders
from mmprep.ingest.fields import MEDIA_FIELDS, OF_THE_ANSWER, SPELLINGS, ColumnMap
from mmprep.ingest.settings import IngestSettings
from mmprep.ingest.values import Fields, bad_record, brief, json_value, structured, text_of
from mmprep.query.lookup import FieldLookup, path_to, plain_key
from mmprep.sample import Sample, Text, Turn
from mmprep.settings import suggest


@dataclass
class TemplateContext:
    """What the templates share while they render one record."""

    record: dict[str, Any]
    context: ParseContext
    choices: int = len(ascii_uppercase)
    """How many choices :lettered has listed."""
    labels: Any = None
    """The record's labels for those choices."""


def _text(value: Any) -> str:
    if isinstance(value, list | dict):
        raise bad_record(f"it is {brief(value)}; pick an item, or add :list, :lettered or :json")
    if isinstance(value, str | bytes):
        return text_of(value, "it")
    return str(value).lower() if isinstance(value, bool) else str(json_value(value))


def items_in(value: Any) -> list[Any]:
    if not isinstance(items := structured(value), list) or not items or None in items:
        raise bad_record(f"it must be a list without gaps, not {brief(value)}")
    return items


def index_of(value: Any, count: int, labels: Any, first: int = 0) -> int:
    """From one of the choices' own labels, a number as a table may spell it, or a letter."""
    if type(value) is str and type(labels) is list and len(labels) == count and value in labels:
        return labels.index(value)
    text = str(value).strip()
    if match := re.fullmatch(r"(\d{1,9})(?:\.0)?|\(?([A-Za-z])[.)]?", text):
        index = int(match[1]) - first if match[1] else ascii_uppercase.index(match[2].upper())
        if 0 <= index < count:
            return index
    raise bad_record(
        f"{brief(value)} is not the letter of one of {count} choices, nor its number from {first}; "
        ":letter counts from 0, :letter1 from 1, and :letter(COLUMN) finds a choice by its text"
    )


def _lettered(value: Any, _: Any, scope: TemplateContext) -> str:
    if len(items := items_in(value)) > len(ascii_uppercase):
        raise bad_record(f"it has {len(items)} choices, which is more than there are letters")
    scope.choices = len(items)
    return "\n".join(f"{a}. {_text(item)}" for a, item in zip(ascii_uppercase, items, strict=False))


def _letter(value: Any, choices: Any, scope: TemplateContext) -> str:
    if choices is None:
        return ascii_uppercase[index_of(value, scope.choices, scope.labels)]
    texts = list(map(_text, items_in(choices)))[: len(ascii_uppercase)]
    if texts.count(_text(value)) != 1:
        raise bad_record(f"{brief(value)} is not exactly one of {brief(texts)}")
    return ascii_uppercase[texts.index(_text(value))]


def _marks(read: Callable[..., Any]) -> Callable[[Any, Any, TemplateContext], list[Any]]:
    def marks(value: Any, label: Any, scope: TemplateContext) -> list[Any]:
        value, labels = structured(value), structured(label)
        several = isinstance(value, list) and value and isinstance(value[0], list | dict)
        if not isinstance(labels, list):
            values = value if several and read is read_box else [value]
            labels = [label] * len(values)
        elif len(values := value if several else [value]) != len(labels):
            raise bad_record(f"it has {len(values)} item(s) but {len(labels)} label(s)")
        return [read(item, scope.context, name) for item, name in zip(values, labels, strict=True)]

    return marks


FORMATS: dict[str, Callable[[Any, Any, TemplateContext], str | list[Any]]] = {
    "text": lambda value, *_: _text(value),
    "list": lambda value, *_: ", ".join(map(_text, items_in(value))),
    "json": lambda value, *_: json.dumps(json_value(value), ensure_ascii=False),
    "lettered": _lettered,
    "letter": _letter,
    "letter1": lambda value, _, scope: ascii_uppercase[
        index_of(value, scope.choices, scope.labels, 1)
    ],
    "box": _marks(read_box),
    "point": _marks(read_points),
}
"""Each is given the value, that of the column in its brackets, and the `TemplateContext`."""


_HOLE = "\0"
"""Stands for each value while the template's own text is searched for placeholders."""
_FIELD = re.compile(r"([^\[\]?\"]+)(?:\[([^\[\]]+)\])?(\?)?")
_TAG = re.compile(r"<(image|video|audio)>")
_FORMAT = re.compile(r"(\w*)(?:\((.+)\))?")


class _TemplateField:
    def __init__(self, name: str, spec: str, flag: str) -> None:
        self.written = f"{flag} {{{name}{':' * bool(spec)}{spec}}}"
        self.optional = name.endswith("?") or spec.endswith("?")
        field, form = _FIELD.fullmatch(name.strip()), _FORMAT.fullmatch(spec.strip(" ?"))
        if not field or not form or (form[2] and form[1] not in ("letter", "box", "point")):
            raise SettingsError(
                f"{self.written} is not {{COLUMN}} or {{COLUMN:FORMAT}}; write {{{{ and }}}} for "
                "braces that are text"
            )
        self.format = form[1] or "text"
        if self.format not in FORMATS:
            raise SettingsError(f"{self.written}: no such format; {suggest(form[1], FORMATS)}")
        fixed = bool(field[2]) and field[2].removeprefix("-").isdecimal()
        self.value = FieldLookup(f"{field[1]}.{field[2]}" if fixed else field[1], flag)
        self.index = FieldLookup(field[2], flag) if field[2] and not fixed else None
        self.argument = FieldLookup(form[2], flag) if form[2] else None
        self.lookups = [lookup for lookup in (self.value, self.index, self.argument) if lookup]
        self.first = 0
        """The number that `index` gives the first item."""
        # ARC has `choices.label` beside `choices.text`, and in a few rows it counts from 1.
        parent, dot, _ = self.value.name.rpartition(".")
        chosen_from = dot and (self.index or self.format == "lettered")
        self._labels = FieldLookup(f"{parent}.label", flag) if chosen_from else None

    def render(self, scope: TemplateContext) -> str | list[Any] | None:
        """None if it is optional and missing."""
        values = {lookup: lookup(scope.record) for lookup in self.lookups}
        value = values[self.value]
        if value is None and self.optional:
            return None
        try:
            for lookup, found in values.items():
                if found is None:
                    raise bad_record(
                        f"the record has nothing in {lookup.name!r}; fill it in, leave such "
                        f"records out with --where, or write {{{self.value.name}?}}"
                    )
            labels = self._labels and self._labels(scope.record)
            if self.index:
                items = items_in(value)
                value = items[index_of(values[self.index], len(items), labels, self.first)]
            elif self.format == "lettered":
                scope.labels = labels
            return FORMATS[self.format](value, self.argument and values[self.argument], scope)
        except BadSample as error:
            raise BadSample(error.reason, f"{self.written}: {error}") from None


class PromptTemplate:
    def __init__(self, text: str, flag: str) -> None:
        # Shells make a line break awkward to type.
        text = re.sub(r"\\(\\?)n", lambda match: "\\n" if match[1] else "\n", text)
        try:
            pieces = list(Formatter().parse(text))
            if _HOLE in text or not text or any(piece[3] for piece in pieces):
                raise ValueError("it is empty, or holds a NUL or a conversion with '!'")
        except ValueError as error:
            raise SettingsError(
                f"{flag} {text!r:.300} cannot be read ({error}); write {{COLUMN}} for a value, "
                "and {{ and }} for braces that are text"
            ) from None
        self._fields = [
            _TemplateField(n, spec or "", flag) for _, n, spec, _ in pieces if n is not None
        ]
        self._lines = "".join(literal + _HOLE * (n is not None) for literal, n, *_ in pieces).split(
            "\n"
        )
        self.lookups = [lookup for field in self._fields for lookup in field.lookups]
        from_one = {field.value.name for field in self._fields if field.format == "letter1"}
        for field in self._fields:
            field.first = int(field.index is not None and field.index.name in from_one)

    def render(self, scope: TemplateContext, listed: ListedMedia | None) -> list[Any]:
        """Parts, and with `listed` the slots of placeholders."""
        lines, values, fields = [], [], iter(self._fields)
        for line in self._lines:
            rendered = [next(fields).render(scope) for _ in range(line.count(_HOLE))]
            if not rendered or rendered.count(None) < len(rendered) or "<" in line:
                lines.append(line)
                values += rendered
        if listed and any(isinstance(value, str) and _TAG.search(value) for value in values):
            scope.context.notes.add("<image> or the like in a column of --user, kept as text")
        text, waiting = "\n".join(lines), iter(values)
        parts: list[Any] = []
        for part in (
            [Text(text)] if listed is None else split_placeholders(text, listed, scope.context)
        ):
            if type(part) is not Text:
                parts.append(part)
                continue
            first, *others = part.text.split(_HOLE)
            add_text(parts, first)
            for after in others:
                if isinstance(value := next(waiting), list):
                    parts += value
                add_text(parts, value + after if isinstance(value, str) else after)
        return parts


_TAKEN = (*MEDIA_FIELDS, "file", "url", "contenturl", "system", "tools")


class PromptDialect:
    def __init__(self, settings: IngestSettings, answered: bool = True) -> None:
        """Without `answered`, it writes prompts alone."""
        self._seed, self._answered = settings.seed, answered
        self._pool = [PromptTemplate(text, "--user") for text in settings.user]
        answer = settings.assistant
        self._answer = None if answer is None else PromptTemplate(answer, "--assistant")
        self._asked = [lookup for template in self._pool for lookup in template.lookups]
        self.lookups = self._asked + (self._answer.lookups if self._answer else [])
        takes: tuple[str, ...] = (*_TAKEN, *(() if self._pool else ("instruction", "input")))
        if settings.format == "text":  # Then a URL or a path only says where the text came from.
            takes = tuple(field for field in takes if field not in ("file", "url"))
        takes += ("output", "caption") if answered and not self._answer else ()
        self.dialect = Dialect(self.read, (), takes)

    def narrowed(
        self, schema: RecordSchema, keys: list[str], columns: ColumnMap, keep: Collection[str]
    ) -> RecordSchema:
        """Without the fields that `read` has no use for, nor the extras that a template shows."""
        shown = {path[0] for lookup in self.lookups if (path := path_to(lookup.name, keys))}
        taken = dict(schema.keys)
        idle = set()
        # A caption must not stand in for an answer that is blank, nor answer a prompt about itself.
        answers = (path_to(column, keys) for column in columns.get("output", SPELLINGS["output"]))
        if "caption" not in columns and (any(answers) or taken.get("caption") in shown):
            idle.add("caption")
        unused = [*schema.unused, *(key for field, key in schema.keys if field in idle)]
        return replace(
            schema,
            keys=[(field, key) for field, key in schema.keys if field not in idle],
            unused=[key for key in unused if key not in shown or plain_key(key) in keep],
            # What a template shows is text, and no verdict on the answer or its reasoning.
            qualifiers=[
                (field, path)
                for field, path in schema.qualifiers
                if field in columns or path[0] not in shown or field not in OF_THE_ANSWER
            ],
        )

    def read(self, fields: Fields, sample: Sample, context: ParseContext) -> None:
        """`fields["record"]` is the whole record."""
        scope, listed = TemplateContext(fields["record"], context), listed_media(fields, context)
        if self._pool:
            asked = self._drawn(sample).render(scope, listed)
            if len(self._pool) > 1:
                context.asked = [lookup(scope.record) for lookup in self._asked]
        else:
            asked = (
                split_placeholders(text, listed, context) if (text := question_of(fields)) else []
            )
        answer = self._answer.render(scope, None) if self._answer else _record_answer(fields)
        unanswered = self._answered and not answer
        if unanswered or not (asked or listed):
            empty, flag = ("answer", "assistant") if unanswered else ("prompt", "user")
            raise bad_record(
                f"the record gives no {empty}; write it from its columns, as in "
                f"--{flag} '{{COLUMN}}'"
            )
        sample.messages = [Turn("user", asked), *[Turn("assistant", answer)] * self._answered]
        add_record_fields(listed, fields, sample, context)

    def _drawn(self, sample: Sample) -> PromptTemplate:
        """The record's prompt. The draw ignores the file's folder, so that the data can move."""
        key = f"{self._seed} {sample.record} {sample.id}".encode(errors="replace")
        draw = int.from_bytes(hashlib.blake2b(key, digest_size=8).digest())
        return self._pool[draw % len(self._pool)]


def _record_answer(fields: Fields) -> list[Any]:
    value = fields.get("output", fields.get("caption", []))
    texts = [
        text_of(answer, "the answer") for answer in (value if isinstance(value, list) else [value])
    ]
    return [Text(texts[0], tuple(texts[1:]))] if texts else []
