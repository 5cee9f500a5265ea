"""CSV and TSV, against `csv.reader`."""

import csv
import io
from contextlib import suppress
from pathlib import Path
from random import Random

from mmprep.errors import BadSample
from tools.fuzz.common import damaged, read, text

_SIGNS = [*'"",;|\t \n\ré\u2028\x85ab', "\r\n", "a.jpg"]
_DAMAGE = [bytes([sign]) for sign in b'"",;|\t \n\rx\xff\0']
_NAMES = ["image", "text", "id", "note"]


def _standard(data: bytes, delimiter: str) -> tuple[dict[int, list[str]], int]:
    """The rows by their first lines, and the first line that it cannot read."""
    lines = [line.decode(errors="replace") for line in data.splitlines(keepends=True)]
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
    rows, line = {}, 1
    with suppress(csv.Error):
        for row in reader:
            rows[line], line = row, reader.line_num + 1
    return rows, line


def _bare(cells: list[str]) -> list[str]:
    """Spaces around a cell, and empty cells at a row's end, are nothing to us."""
    cells = [cell.strip(" \t") for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _opens_rows_of_media(
    data: bytes, line: int, end: int, delimiter: str, rows: dict[int, list[str]]
) -> bool:
    """Whether a row of several lines begins here, each of which looks like a row with its media.

    the manual takes its quotes for stray ones, as it does if only the lines are as wide as
    the header.
    """
    end = next((start for start in rows if start > line), end)
    lines = [one.decode(errors="replace") for one in data.splitlines()[line - 1 : end - 1]]
    cells = [one.split(delimiter) for one in lines if one.strip()]
    if line not in rows or len(cells) < 2 or {len(row) for row in cells} != {len(rows[1])}:
        return False
    columns = zip(*cells, strict=True)
    named = any(all(cell.strip().endswith(".jpg") for cell in column) for column in columns)
    return named or len(rows[line]) != len(rows[1])


def case(draw: Random, folder: Path) -> str:
    names, delimiter = _NAMES[: draw.randint(2, 4)], draw.choice(",,;|\t")
    rows = [
        [draw.choice(["a.jpg", f"x{text(draw, _SIGNS)}"]), *(text(draw, _SIGNS) for _ in names[1:])]
        for _ in range(draw.randint(1, 5))
    ]
    quoting, written = draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), io.StringIO()
    csv.writer(written, delimiter=delimiter, quoting=quoting).writerows([names, *rows])
    data, path = written.getvalue().encode(), folder / ("a.tsv" if delimiter == "\t" else "a.csv")
    if not (valid := draw.random() < 0.3):
        if draw.random() < 0.1:  # Which row is then the header is ours to say.
            read(draw, path, damaged(draw, data, _DAMAGE))
            return "header damaged"
        data = damaged(draw, data, _DAMAGE, data.index(b"\n") + 1)
    if (found := read(draw, path, data)) is None:
        assert not valid, data
        return "refused"
    ours = {n: None if isinstance(r, BadSample) else list(r.values()) for n, r in found}
    theirs, end = _standard(data, delimiter)
    rejected = [line for line, cells in ours.items() if cells is None]
    if valid and quoting == csv.QUOTE_ALL and not rejected:
        assert list(ours.values()) == rows, (data, ours)
    for line in sorted({*ours, *theirs} - {1}):
        if line >= end:
            break
        if _opens_rows_of_media(data, line, end, delimiter, theirs):
            return "stray quotes"
        if line in rejected and line in theirs:
            assert not valid or "one row or several" in str(dict(found)[line]), (data, found)
        elif line in theirs:
            assert _bare(ours.get(line) or []) == _bare(theirs[line]), (data, line, found)
        else:  # It lies within a row of theirs.
            assert line in rejected, (data, line, found)
    return "with rejects" if rejected else "valid" if valid else "read alike"
