"""CSV and TSV: splitting rows, finding the header, and reading records.

Every cell is text, and an empty one is a missing value. A stray quote spoils only its own line.
"""

import csv
import re
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

from mmprep.errors import RunError, SettingsError
from mmprep.ingest import values
from mmprep.ingest.fields import FIELD_OF
from mmprep.ingest.readers import stream
from mmprep.ingest.readers.base import (
    AnnotationFile,
    Chunk,
    Container,
    NumberedRecord,
    pick,
    value_or_error,
)
from mmprep.ingest.readers.lines import whole_lines
from mmprep.ingest.values import (
    bad_record,
    brief,
    decode_text,
    is_turns,
    kind_of,
    structured,
    too_large,
)
from mmprep.query.lookup import plain_key


class CsvRow(NamedTuple):
    lines: list[str]
    cells: list[str] | None
    """None if its quotes do not match, or are ambiguous."""
    settled: bool = True
    """False if reading it looked at later lines, so that no chunk may end after it."""
    ambiguous: bool = False
    """Whether it is a line of what may be one row with a quoted cell, or several rows."""


def split_rows(lines: Iterable[str], delimiter: str, width: int = 0) -> Iterator[CsvRow]:
    """`lines` keep their ends. Spaces around a cell are dropped, unless it quotes them.

    `width` is the number of columns, if that is known.

    >>> [row.cells for row in split_rows(['a ," b"\\n', 'c,"d\\n', 'e,"f\\n', 'g"'], ",")]
    [['a', ' b'], None, ['e', 'f\\ng']]
    """
    csv.field_size_limit(max(csv.field_size_limit(), values.MAX_RECORD_BYTES))
    source, ahead = iter(lines), deque[str]()
    # For this many more lines, a quote that stays open is known never to close properly.
    unclosed = 0

    def following(taken: list[str]) -> Iterator[str]:
        yield taken[0]
        while not unclosed and (line := ahead.popleft() if ahead else next(source, "")):
            taken.append(line)
            yield line

    while line := ahead.popleft() if ahead else next(source, ""):
        taken = [line]
        cells = (
            _quoted_cells(following(taken), delimiter, taken)
            if '"' in line
            else _unquoted_cells(line, delimiter)
        )
        unclosed = max(0, unclosed - 1, len(taken) - 2 if cells is None else 0)
        several = cells is not None and len(taken) > 1 and _are_rows(taken, delimiter, width)
        if several and len(cells or ()) == width and not _name_media(taken, delimiter):
            for left, line in enumerate(taken, 1 - len(taken)):
                yield CsvRow([line], None if line.strip() else [""], not (left or ahead), True)
            continue
        if cells is None or several:
            ahead.extendleft(reversed(taken[1:]))
            # Most tab-separated files quote nothing: there a quote is just text.
            is_text = delimiter == "\t" and _are_rows([line], delimiter, width)
            taken, cells = [line], _unquoted_cells(line, delimiter) if is_text else None
        yield CsvRow(taken, cells, not ahead)


def _unquoted_cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip(" \t\r\n") for cell in line.split(delimiter)]


def _are_rows(lines: list[str], delimiter: str, width: int) -> bool:
    """Whether each line is a whole row. Prose has commas too, so those need a column of media."""
    rows = [_unquoted_cells(line, delimiter) for line in lines if line.strip()]
    if {len(row) for row in rows} != {width or max(2, len(rows[0]))}:
        return False
    return delimiter == "\t" or _name_media(lines, delimiter)


def _name_media(lines: list[str], delimiter: str) -> bool:
    """Whether, if each line is a row, some column holds only paths."""
    rows = [_unquoted_cells(line, delimiter) for line in lines if line.strip()]
    columns = zip(*rows, strict=True)
    return any(all(kind_of(cell) and '"' not in cell for cell in column) for column in columns)


def _quoted_cells(lines: Iterator[str], delimiter: str, taken: list[str]) -> list[str] | None:
    try:
        cells = next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return None
    for i, cell in enumerate(cells):
        if (bare := cell.strip(" \t")) != cell:
            quoted = '"' + cell.replace('"', '""') + '"'
            cells[i] = cell if quoted in "".join(taken) else bare
    return cells


def has_text(row: CsvRow) -> bool:
    """False for a blank row, a rule of dashes or a code fence."""
    if row.cells is None:
        return True
    first = next(filter(None, row.cells), "")
    if first.startswith(("---", ":--", "```")):
        return any(cell.strip("-:`") for cell in row.cells)
    return bool(first)


def decoded_lines(data: bytes) -> list[str]:
    """Bytes that are not UTF-8 survive, so that only their own row is rejected."""
    return [line.decode(errors="surrogateescape") for line in data.splitlines(keepends=True)]


DELIMITERS = "\t|;,"
"""Where two fit equally well, the one that is rarer in prose is meant."""
_NO_DELIMITER = "\x1f"
"""In a table of one column, a comma is text."""
_ROWS_SEEN = 50


@dataclass(frozen=True)
class CsvHeader:
    delimiter: str
    names: tuple[str, ...]
    """The columns' names. One may be empty."""
    lines: int
    """The number of lines before the first row of data."""
    titles: int = 0
    """How many of those hold text that is not the header."""
    known: int = 0
    """How many of the names a dialect or a flag knows."""
    fit: float = 0
    """The share of the rows below it that are as wide."""

    @property
    def named(self) -> int:
        return sum(map(bool, self.names))


def find_header(head: bytes, wanted: Collection[str], delimiters: str) -> CsvHeader:
    """`wanted` are the columns that flags name."""
    lines = decoded_lines(head)
    return header_among(lambda delimiter: split_rows(lines, delimiter), wanted, delimiters)


def header_among(
    rows: Callable[[str], Iterable[CsvRow]], wanted: Collection[str], delimiters: str
) -> CsvHeader:
    """`rows` gives the table's rows, if they are split at a delimiter."""
    known = {*FIELD_OF, *map(plain_key, wanted), *(plain_key(w).split(".")[0] for w in wanted)}
    by_number = bool(wanted) and all(name.isdecimal() for name in wanted)
    found = [_header(rows(delimiter), delimiter, known) for delimiter in delimiters]
    header = max(
        found, key=lambda candidate: (candidate.known, len(candidate.names) > 1, candidate.fit)
    )
    if len(header.names) == 1:
        header = _header(rows(_NO_DELIMITER), _NO_DELIMITER, known)
    if by_number and not set(wanted) & set(header.names):
        numbers = tuple(str(i + 1) for i in range(len(header.names)))
        if header.known == len(numbers):
            return replace(header, names=numbers)
        return CsvHeader(header.delimiter, numbers, 0, fit=header.fit)
    media = [bool(kind_of(name) or re.match(r"https?://", name)) for name in header.names]
    if not header.known and sorted(media) == [False, True]:  # As in Conceptual Captions.
        names = tuple("file" if is_media else "caption" for is_media in media)
        return CsvHeader(header.delimiter, names, 0, fit=header.fit)
    return header


def _header(table: Iterable[CsvRow], delimiter: str, known: set[str]) -> CsvHeader:
    rows, passed, titles = list[CsvHeader](), 0, 0
    for row in table:
        if len(rows) == _ROWS_SEEN:
            break
        passed += len(row.lines)
        if has_text(row):
            names = tuple(plain_key(cell) for cell in row.cells or ())
            rows.append(CsvHeader(delimiter, names, passed, titles, len(known & set(names))))
            titles += len(row.lines)
    best = CsvHeader(delimiter, (), passed)
    for number, candidate in enumerate(rows):
        below = [len(other.names) == len(candidate.names) for other in rows[number + 1 :]]
        candidate = replace(candidate, fit=sum(below) / len(below) if below else 0)
        if not number or _is_title(best, candidate):
            best = candidate
    return best


def _is_title(above: CsvHeader, row: CsvHeader) -> bool:
    """Whether `above` is a title over the real header, `row`. Cells of data may say "text" too."""
    if row.known <= above.known or row.fit < 0.5:
        return False
    if above.known:
        return above.named == 1 < row.named and 2 * row.known > row.named
    smaller = len(above.names) != len(row.names) or 2 * above.named <= row.named
    return smaller or 2 * row.known > row.named or (row.known > 1 and row.titles < 3)


def column_names(header: CsvHeader, path: str) -> tuple[str, ...]:
    for name, count in Counter(header.names).items():
        if name and count > 1:
            raise SettingsError(
                f"{path}:{header.lines}: two columns are named {name!r}; rename one"
            )
        if not name.isprintable():
            raise SettingsError(
                f"{path}:{header.lines}: the column name {name!a} is not UTF-8 text; "
                "name the file's encoding, as in --encoding cp1252"
            )
    return tuple(name or f"column_{i + 1}" for i, name in enumerate(header.names))


_CAPTION_LISTS = {"cap", "captions"}
_TURN_LISTS = {"prompt", "completion", "chosen", "rejected"}
"""Columns that may hold text, or else a list, which a cell can only spell out."""


def is_record(row: CsvRow, header: CsvHeader) -> bool:
    """Joined files repeat their header."""
    cells = row.cells or [""]
    may_repeat = len(cells) > 1 and cells[0][-1:].lower() == header.names[0][-1:]
    repeats = may_repeat and header.known and tuple(map(plain_key, cells)) == header.names
    return has_text(row) and not repeats


def _size(lines: Iterable[str]) -> int:
    return len("".join(lines).encode(errors="surrogateescape"))


def _lines(source: AnnotationFile) -> Iterator[str]:
    passed = 0
    for _, data in whole_lines(source.stream):
        if data is None:
            raise RunError(f"{source.name}:{passed + 1}: {too_large()}")
        yield from (lines := decoded_lines(data))
        passed += len(lines)


def _chunks(source: AnnotationFile) -> Iterator[Chunk]:
    header: CsvHeader = source.layout
    if not header.names:
        return
    lines = _lines(source)
    offset, first = _size(islice(lines, header.lines)), header.lines + 1
    size = count = spanned = 0
    for row in split_rows(lines, header.delimiter, len(header.names)):
        size, spanned = size + _size(row.lines), spanned + len(row.lines)
        count += is_record(row, header)
        if size >= stream.BLOCK_BYTES and row.settled:
            yield Chunk(source, first, count, offset, size)
            offset, first = offset + size, first + spanned
            size = count = spanned = 0
    yield Chunk(source, first, count, offset, size)


def _read(chunk: Chunk, rows: Sequence[int]) -> Iterator[NumberedRecord]:
    def numbered() -> Iterator[tuple[int, CsvRow]]:
        number, header = chunk.first, chunk.source.layout
        for row in split_rows(decoded_lines(chunk.data()), header.delimiter, len(header.names)):
            if is_record(row, header):
                yield number, row
            number += len(row.lines)

    for number, row in pick(numbered(), rows):
        yield number, value_or_error(_record, row, chunk.source)


def _record(row: CsvRow, source: AnnotationFile) -> dict[str, Any]:
    names, cells, text = source.layout.names, row.cells, "".join(row.lines)
    if not text.isascii():
        decode_text(text.encode(errors="surrogateescape"))
    if row.ambiguous:
        raise bad_record(
            f"the quotes around {brief(text.strip())} and the lines next to it may make them one "
            "row or several; remove a stray quote, or save the table with commas"
        )
    if cells is None:
        raise bad_record(
            f"the quotes in {brief(text.strip())} do not match; put the whole cell in "
            "quotes, and double each quote within it"
        )
    if any(cells[len(names) :]) or any(names[len(cells) :]):
        raise bad_record(
            f"the row has {len(cells)} cell(s) and the header {len(names)}; put cells that hold "
            f"{source.layout.delimiter!r} or a line break in quotes, or remove the row"
        )
    return record_of(cells, source)


def record_of(cells: Iterable[str], source: AnnotationFile) -> dict[str, Any]:
    record: dict[str, Any] = dict(zip(source.columns or (), cells, strict=False))
    for name in _CAPTION_LISTS.intersection(record):
        value = structured(record[name])
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            record[name] = value
    for name in _TURN_LISTS.intersection(record):
        if is_turns(value := structured(record[name])):
            record[name] = value
    return record


DELIMITED = Container(_chunks, _read, has_cells=True)
