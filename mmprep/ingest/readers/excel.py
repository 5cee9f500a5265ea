"""Excel workbooks. A sheet is a table, whose cells become the text that a CSV file would hold."""

import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

from mmprep.errors import BadSample, SettingsError
from mmprep.ingest.readers.base import (
    AnnotationFile,
    Chunk,
    Container,
    NumberedRecord,
)
from mmprep.ingest.readers.delimited import (
    CsvRow,
    column_names,
    header_among,
    is_record,
    record_of,
)
from mmprep.ingest.readers.stream import FileStream
from mmprep.ingest.values import bad_record, kind_of
from mmprep.settings import suggest

WORKBOOKS = ("xlsx", "xlsm")
_CONTROL = re.compile(r"_x(00[01][0-9A-F])_")
"""How Excel writes a carriage return, and the like."""
_DIGITS = re.compile(r"(0+)(?:\.(0+))?(%?)")
"""The number formats that change what a value says: 007, 1.50 and 50%."""


@dataclass
class _Sheet:
    rows: dict[int, list[str]] = field(default_factory=dict)
    """By their numbers, those that hold anything."""
    faults: dict[int, dict[int, str]] = field(default_factory=dict)
    """By row and column, the cells that have no value to read."""
    hidden: bool = False
    hidden_rows: int = 0


@dataclass
class _Workbook:
    sheets: dict[str, _Sheet]
    has_pictures: bool


def _text(value: Any, number_format: str) -> str:
    """
    >>> [_text(7, "000"), _text(0.125, "0.0%"), _text(0.1 + 0.2, "General"), _text(2.0, "#,##0")]
    ['007', '12.5%', '0.3', '2']
    """
    if isinstance(value, str):
        return _CONTROL.sub(lambda match: chr(int(match[1], 16)), value).strip(" \t")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        number = Decimal(value if isinstance(value, int) else f"{value:.15g}")  # As Excel shows.
        match = _DIGITS.fullmatch(number_format)
        whole, decimals, percent = match.groups("") if match else ("", "", "")
        before, _, after = f"{(number * (100 if percent else 1)).normalize():f}".partition(".")
        after = after.ljust(len(decimals), "0")  # Digits are added, but none is rounded away.
        return f"{before.zfill(len(whole))}{'.' if after else ''}{after}{percent}"
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return "" if value is None else str(value)


def _filled(sheet: Any) -> list[Any]:
    """`iter_rows` would make each cell up to the last formatted one, which may be billions."""
    return [cell for _, cell in sorted(sheet._cells.items()) if cell.value is not None]


def _sheet(formulas: Any, results: Any) -> _Sheet:
    sheet = _Sheet(hidden=formulas.sheet_state != "visible")

    def put(row: int, column: int, text: str) -> None:
        cells = sheet.rows.setdefault(row, [])
        cells += [""] * (column - len(cells))
        cells[column - 1] = text

    for written in _filled(formulas):
        cell = results.cell(written.row, written.column) if written.data_type == "f" else written
        text = _text(cell.value, cell.number_format)
        if cell.data_type == "e" or (cell.value is None and cell.data_type == "n"):
            text = text or "a formula without a saved result"
            sheet.faults.setdefault(cell.row, {})[cell.column] = f"{cell.coordinate} holds {text}"
        if text:
            put(cell.row, cell.column, text)
    for merged in formulas.merged_cells.ranges:  # Such a cell belongs to each of its rows.
        column, first = merged.min_col, sheet.rows.get(merged.min_row, [])
        for row in range(merged.min_row + 1, merged.max_row + 1) if len(first) >= column else ():
            if row in sheet.rows:
                put(row, column, first[column - 1])
                if fault := sheet.faults.get(merged.min_row, {}).get(column):
                    sheet.faults.setdefault(row, {})[column] = fault
    shown = formulas.row_dimensions
    sheet.hidden_rows = sum(row in shown and shown[row].hidden for row in sheet.rows)
    return sheet


@lru_cache(1)
def _workbook(stream: FileStream) -> _Workbook:
    try:
        import openpyxl
    except ImportError:
        raise SettingsError(
            f"{stream.path} is an Excel workbook; pip install 'mmprep[excel]', or save it as CSV"
        ) from None
    file = io.BytesIO(stream.whole())
    try:
        with warnings.catch_warnings(action="ignore"):  # About features that it would not save.
            formulas = results = openpyxl.load_workbook(file, keep_links=False)
            if any(cell.data_type == "f" for s in formulas.worksheets for cell in _filled(s)):
                results = openpyxl.load_workbook(file, keep_links=False, data_only=True)
        pictures = any(name.startswith("xl/media/") for name in zipfile.ZipFile(file).namelist())
    except Exception as error:  # Any error is possible from a damaged workbook.
        raise SettingsError(
            f"{stream.path} cannot be read as an Excel workbook ({error!s:.200}); save it again"
        ) from None
    return _Workbook({s.title: _sheet(s, results[s.title]) for s in formulas.worksheets}, pictures)


def _rows(sheet: _Sheet) -> Iterator[CsvRow]:
    """Each row stands for one line, so that a header's line is its row's number."""
    width = max(map(len, sheet.rows.values()), default=0)
    for number in range(1, max(sheet.rows, default=0) + 1):
        cells = sheet.rows.get(number)
        yield CsvRow([""], cells + [""] * (width - len(cells)) if cells else [""])


def sheets_of(
    source: AnnotationFile, patterns: Sequence[str], wanted: Collection[str]
) -> Iterator[AnnotationFile]:
    """Those that --subset chooses, or the only one. `wanted` are the columns that flags name."""
    workbook = _workbook(source.stream)
    filled = [name for name, sheet in workbook.sheets.items() if sheet.rows]
    chosen = [] if patterns else [name for name in filled if not workbook.sheets[name].hidden]
    if len(chosen) != 1 and not patterns:
        raise SettingsError(
            f"{source.name} has the sheets {', '.join(map(repr, filled))}; name this file, and "
            "choose one with --subset NAME, or all with --subset '*'"
            if filled
            else f"{source.name} has no sheet with any cell; fill it in, or leave it out"
        )
    for pattern in patterns:
        if not (
            found := [name for name in filled if name == pattern or fnmatchcase(name, pattern)]
        ):
            raise SettingsError(
                f"--subset: {source.name} has no sheet {pattern!r}; {suggest(pattern, filled)}"
            )
        chosen += [name for name in found if name not in chosen]
    for title in chosen:
        sheet = workbook.sheets[title]
        name = f"{source.name}#{title}" if len(filled) > 1 else source.name
        cells = (cell for row in sheet.rows.values() for cell in row)
        if workbook.has_pictures and not any(kind_of(cell) or "://" in cell for cell in cells):
            raise SettingsError(
                f"{name} holds pasted pictures, which are not read; save them as files and put "
                "their paths in a column, or remove them"
            )
        header = header_among(lambda _: _rows(sheet), wanted, "\t")  # noqa: B023
        notes = (
            ("line(s) above a table's header, skipped", header.titles),
            ("hidden row(s) of a sheet, read too", sheet.hidden_rows),
            ("workbook(s) with pasted pictures, which are not read", int(workbook.has_pictures)),
            (
                f"sheet(s) of {source.name} not read",
                (title == chosen[0]) * (len(filled) - len(chosen)),
            ),
        )
        columns = column_names(header, name)
        yield replace(source, name=name, layout=(title, header), columns=columns, notes=notes)


def _numbered(source: AnnotationFile) -> list[tuple[int, CsvRow]]:
    title, header = source.layout
    rows = enumerate(_rows(_workbook(source.stream).sheets[title]), 1)
    return [(n, row) for n, row in rows if n > header.lines and is_record(row, header)]


def _chunks(source: AnnotationFile) -> Iterator[Chunk]:
    """One for a sheet, since each worker that reads any of it has to load all."""
    yield Chunk(source, 1, len(_numbered(source)))


def _read(chunk: Chunk, rows: Sequence[int]) -> Iterator[NumberedRecord]:
    source, numbered = chunk.source, _numbered(chunk.source)
    faults = _workbook(source.stream).sheets[source.layout[0]].faults
    for number, row in map(numbered.__getitem__, rows):
        fault = next(iter(faults.get(number, {}).values()), None)
        yield number, _unreadable(fault) if fault else record_of(row.cells or (), source)


def _unreadable(fault: str) -> BadSample:
    return bad_record(f"the cell {fault}; mend it in Excel, and save the workbook there")


EXCEL = Container(_chunks, _read, has_cells=True)
