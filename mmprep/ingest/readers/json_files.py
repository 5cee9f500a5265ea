"""JSON Lines, and files that are one JSON value: an array or object of records, or one record."""

import codecs
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from mmprep import storage
from mmprep.errors import BadSample, RunError
from mmprep.ingest import values
from mmprep.ingest.fields import FIELD_OF, TEXT_FIELDS
from mmprep.ingest.readers.base import (
    AnnotationFile,
    Chunk,
    Container,
    NumberedRecord,
    value_or_error,
)
from mmprep.ingest.readers.lines import by_line
from mmprep.ingest.values import (
    brief,
    decode_json,
    decode_text,
    kind_of,
    not_unicode,
    too_deep,
    too_large,
)
from mmprep.query.lookup import plain_key

_NOT_JSON = {"```": "a Markdown code fence", "//": "a comment", "#": "a comment", "{'": "Python"}


class NotJson(BadSample):
    """A syntax error, so the record may not end where it seems to."""


def non_json_hint(text: str) -> str:
    """The start of a message, if the text is something that people take for JSON."""
    found = [what for start, what in _NOT_JSON.items() if text.lstrip("[ \t\r\n").startswith(start)]
    return f"{found[0]} is " if found else ""


def parse_json(data: bytes) -> Any:
    try:
        return decode_json(data)
    except (ValueError, RecursionError):
        pass
    # Files that were joined each bring their byte-order mark.
    data = data.removeprefix(codecs.BOM_UTF8)
    # Python and pandas write NaN for a missing value. This parser reads it, and explains more.
    try:
        record = json.loads(data.decode(errors="replace"), parse_constant=lambda _: None)
        decode_text(data)
        msgspec.json.encode(record)
    except UnicodeEncodeError:
        raise not_unicode() from None
    except RecursionError:
        raise too_deep() from None
    except json.JSONDecodeError as error:
        near = error.doc[max(0, error.pos - 30) : error.pos + 30].strip()
        raise NotJson(
            "bad_json",
            f"{non_json_hint(error.doc)}not valid JSON near {near!r} ({error.msg}); "
            "mend or remove it",
        ) from None
    except ValueError as error:
        raise BadSample("bad_json", f"not readable as JSON ({error}); mend or remove it") from None
    return record


JSON_LINES = by_line(lambda line, _: parse_json(line.rstrip().removesuffix(b",") or line))


class ArrayScanner:
    """Finds where the elements of a JSON array end, without parsing them or holding the file.

    Streaming parsers give no byte offsets, and stop at a NaN or a badly encoded string. With
    offsets, workers can share one file, and such an element affects no other.

    Feed it the array's bytes in order, from just after the opening bracket.

    >>> scanner = ArrayScanner()
    >>> scanner.feed(b'{"a": [1, 2]}, "x,').tolist(), scanner.feed(b']", 3] ').tolist()
    ([13], [2, 5])
    >>> scanner.closed
    True
    """

    def __init__(self) -> None:
        self.closed = False
        self._depth = 0
        self._in_string = False
        self._escaping = False

    def feed(self, block: bytes) -> NDArray[np.intp]:
        """The offsets in `block` of each comma, or closing bracket, that ends an element."""
        data = np.frombuffer(block, np.uint8)
        folded = data | 0x20  # Turns square brackets into curly ones.
        marked = data == ord('"')
        marked[self._escaped(data)] = False
        marked |= data == ord(",")
        marked |= folded == ord("{")
        marked |= folded == ord("}")
        where = np.flatnonzero(marked)
        if not len(where):
            return where
        quotes = data[where] == ord('"')
        inside = np.logical_xor.accumulate(quotes) ^ self._in_string
        self._in_string = bool(inside[-1])

        where = where[~(inside | quotes)]
        marks = folded[where]
        steps = (marks == ord("{")).astype(np.int8) - (marks == ord("}"))
        depth = self._depth + np.cumsum(steps)
        self._depth += int(steps.sum())
        ends = (marks == ord(",")) & (depth == 0)
        if len(closing := np.flatnonzero(depth < 0)):
            self.closed = True
            ends[closing[0]] = True
            ends[closing[0] + 1 :] = False
        offsets: NDArray[np.intp] = where[ends]
        return offsets

    def _escaped(self, data: NDArray[np.uint8]) -> NDArray[np.intp]:
        """The offsets that follow the first, third, fifth... backslash of a run."""
        slashes = np.flatnonzero(data == ord("\\"))
        if self._escaping:
            slashes = np.concatenate([[-1], slashes])
        starts = np.maximum.accumulate(np.where(np.diff(slashes, prepend=-3) > 1, slashes, -1))
        escaped: NDArray[np.intp] = slashes[(slashes - starts) % 2 == 0] + 1
        self._escaping = bool(len(escaped) and escaped[-1] == len(data))
        return escaped[escaped < len(data)]


_TEXT = rb'"(?:[^"\\\0-\x1f]|\\.)*"'
_MEMBER = re.compile(rb"\s*(?P<key>%b)\s*:\s*(?P<opens>.)" % _TEXT, re.DOTALL)
_FIRST_IS_OBJECT = re.compile(rb"\s*(%b\s*:\s*)?\{" % _TEXT)
_TURN = re.compile(rb'(?i)\s*\{\s*"(role|from|content)"')
_HOLDERS = ("data", "annotations", "records")
_DESCRIBE_A_FILE = {"id", "name", "url", "path"}
"""Fields that the object around the records may have too."""
_COCO = {"info", "licenses", "images", "annotations", "categories", "type"}


@dataclass(frozen=True)
class JsonLayout:
    start: int
    """Just after the bracket or brace that opens the records."""
    keyed: bool = False
    """Whether they are the values of an object, whose keys are their ids."""
    before: bytes | None = None
    """If they lie within an outer object, its members so far."""
    sounds: bool = False
    """Whether this is a manifest of Audio Flamingo, whose records give a sound as `name`."""


LayoutOrContainer = JsonLayout | Literal["jsonl", "json_record", "coco"]
"""The layout of a JSON document, or the name of another container."""


class _FirstValue:
    """The file's first JSON value, as far as the head holds it."""

    def __init__(self, head: bytes) -> None:
        self.head, self.start = head, len(head) - len(head.lstrip()) + 1
        scanner = ArrayScanner()
        self.ends = [self.start + end for end in scanner.feed(head[self.start :]).tolist()]
        self.closed = scanner.closed
        self.after = head[self.ends[-1] + 1 :].strip() if self.closed else b""
        self.one_line = self.closed and len(head[self.start : self.ends[-1]].splitlines()) <= 1

    def as_record(self) -> LayoutOrContainer:
        """The container if this value is one record: a line of JSON Lines, or the whole file."""
        if re.match(rb"[ \t]*[\r\n]", self.head[self.start :]):
            return "json_record"
        spread = self.closed and not self.one_line
        whole = spread and not isinstance(value_or_error(parse_json, self.head), NotJson)
        return "json_record" if whole else "jsonl"


def find_layout(head: bytes) -> LayoutOrContainer:
    """How a JSON file holds its records. `head` opens with a bracket or a brace."""
    value = _FirstValue(head)
    return _of_array(value) if head[value.start - 1] == ord("[") else _of_object(value)


def _of_array(value: _FirstValue) -> LayoutOrContainer:
    if value.ends:
        first = value_or_error(parse_json, value.head[value.start : value.ends[0]])
        keys = {plain_key(key) for key in first} if isinstance(first, dict) else set()
        of_turns = keys >= {"role", "content"} or keys >= {"from", "value"}
    else:
        of_turns = bool(_TURN.match(value.head, value.start))
    if of_turns:
        return value.as_record()
    return (
        "jsonl" if value.one_line and value.after[:1] in (b"[", b"{") else JsonLayout(value.start)
    )


def _of_object(value: _FirstValue) -> LayoutOrContainer:
    if value.after:
        return value.as_record()
    head, starts = value.head, [value.start, *(end + 1 for end in value.ends)]
    matches = (_MEMBER.match(head, start) for start in starts)
    members = {plain_key(m["key"][1:-1].decode(errors="replace")): m for m in matches if m}
    if _COCO >= members.keys() > set() and re.search(rb'"(image_id|file_name)"', head):
        return "coco"
    fields = (members.keys() & FIELD_OF.keys()) - _DESCRIBE_A_FILE
    for key, member in members.items():
        holds = member["opens"] in b"[{" and _FIRST_IS_OBJECT.match(head, member.end())
        if key in _HOLDERS and holds and not fields:
            before = head[value.start - 1 : member.start()]
            return JsonLayout(member.end(), member["opens"] == b"{", before)
    all_objects = all(member["opens"] == b"{" for member in members.values())
    if all_objects and 2 * len(fields) < len(members) and (value.closed or len(members) > 1):
        return JsonLayout(value.start, keyed=True)
    return value.as_record()


_split = msgspec.json.Decoder(list[msgspec.Raw]).decode


def _chunks(source: AnnotationFile) -> list[Chunk]:
    layout: JsonLayout = source.layout
    scanner, chunks, tail = ArrayScanner(), list[Chunk](), b""
    position, offset, first, blank = 0, layout.start, 1, True

    def add(end: int, count: int) -> None:
        nonlocal offset, first
        too_large = count == 1 and end - offset > values.MAX_RECORD_BYTES
        chunks.append(Chunk(source, first, count, offset, end - offset, too_large))
        offset, first = end + 1, first + count

    for whole in source.stream.blocks():
        block = whole[max(0, layout.start - position) :]
        position += len(whole)
        if scanner.closed:
            tail = (tail + block).lstrip()[: values.MAX_RECORD_BYTES]
            continue
        ends, base = scanner.feed(block).tolist() if block else [], position - len(block)
        if scanner.closed:
            if block[ends[-1]] != ord("}" if layout.keyed else "]"):
                raise RunError(
                    f"{source.name}:{first + len(ends) - 1}: a bracket here closes a brace, or a "
                    "brace a bracket; mend this record's brackets"
                )
            tail = block[ends[-1] + 1 :].lstrip()
            last = block[ends[-2] + 1 if len(ends) > 1 else 0 : ends[-1]]
            if not last.strip() and (blank or len(ends) > 1):
                ends.pop()  # The array is empty, or has a comma after its last record.
        if not ends:
            blank = blank and not block.strip()
            continue
        blank = not block[ends[-1] + 1 :].strip()
        if base + ends[0] - offset > values.MAX_RECORD_BYTES:
            add(base + ends.pop(0), 1)
        if ends:
            add(base + ends[-1], len(ends))
    if not scanner.closed:
        # An unknown number of records is gone, so this cannot be counted as one reject.
        raise RunError(
            f"{source.name}:{first}: the JSON array never closes. The file is cut short, "
            "or this record has an unmatched quote or bracket; fetch it again or mend it"
        )
    described = _with_outer_members(source, tail, first - 1)
    return [replace(chunk, source=described) for chunk in chunks]


def _with_outer_members(source: AnnotationFile, tail: bytes, records: int) -> AnnotationFile:
    layout: JsonLayout = source.layout
    outer = value_or_error(parse_json, (layout.before + b'"":0' if layout.before else b"{}") + tail)
    if not isinstance(outer, dict):
        raise RunError(
            f"{source.name}:{records}: text follows the end of the JSON array ({tail[:40]!r}); "
            "mend this record's brackets, or save each array as its own file"
        )
    outer.pop("", None)
    for key, value in outer.items():
        if _holds_records(value):
            raise RunError(
                f"{source.name} has more records under {brief(key)}; save each list as its own file"
            )
    unused = [key for key in list(outer)[:20] if key != "split_path"]
    notes = tuple((f"unused key {brief(key)} beside a file's records", 1) for key in unused)
    source = replace(source, notes=notes)
    if "flamingo_task" not in outer and "split_path" not in outer:
        return source
    folder = str(outer.get("split_path") or "")
    roots = (*(storage.join(root, folder) for root in source.roots if folder), *source.roots)
    return replace(source, roots=roots, layout=replace(layout, sounds=True))


def _holds_records(value: Any) -> bool:
    items = list(value.values()) if isinstance(value, dict) else value
    first = items[0] if isinstance(items, list) and items else None
    return isinstance(first, dict) and any(FIELD_OF.get(plain_key(k)) in TEXT_FIELDS for k in first)


def _read(chunk: Chunk, rows: Sequence[int]) -> Iterator[NumberedRecord]:
    layout: JsonLayout = chunk.source.layout
    if chunk.too_large:
        yield chunk.first, too_large()
        return
    pieces = _pieces(chunk, layout)
    for row in rows:
        try:
            value = decode_json(pieces[row])
        except (ValueError, RecursionError):
            value = _parse(bytes(pieces[row]), chunk, row)
        if layout.keyed:
            value = _keyed(value)
        if layout.sounds and isinstance(value, dict) and "name" in value:
            value.setdefault("sound", value.pop("name"))
        yield chunk.first + row, value


def _pieces(chunk: Chunk, layout: JsonLayout) -> Sequence[bytes | msgspec.Raw]:
    data = chunk.data()
    if not layout.keyed:
        with suppress(ValueError, RecursionError):  # Faster than the scanner, but stricter.
            if len(raw := _split(b"[%b]" % data)) == chunk.count:
                return raw
    ends = [-1, *ArrayScanner().feed(data + b",").tolist()]
    pieces = [data[start + 1 : end] for start, end in pairwise(ends)]
    # Nothing between two commas stays a syntax error.
    return [b"{%b}" % p if layout.keyed and p.strip() else p for p in pieces]


def _keyed(member: Any) -> Any:
    if isinstance(member, BadSample):
        return member
    ((key, value),) = member.items()
    if not isinstance(value, dict):
        return value
    return {"id": key, "file": key, **value} if kind_of(key) else {"id": key, **value}


def _parse(data: bytes, chunk: Chunk, row: int) -> Any:
    value = value_or_error(parse_json, data)
    if isinstance(value, NotJson):
        raise RunError(
            f"{chunk.source.name}:{chunk.first + row}: {value}. It may hide any number of other "
            "records, since the file is not JSON Lines, with one record a line"
        )
    return value


def _whole(source: AnnotationFile) -> Iterator[Chunk]:
    size = sum(map(len, source.stream.blocks()))
    yield Chunk(source, 1, 1, 0, size, size > values.MAX_RECORD_BYTES)


def _read_whole(chunk: Chunk, _: Sequence[int]) -> Iterator[NumberedRecord]:
    yield 1, too_large() if chunk.too_large else _parse(chunk.data(), chunk, 0)


JSON_DOCUMENT = Container(_chunks, _read)
JSON_RECORD = Container(_whole, _read_whole)
