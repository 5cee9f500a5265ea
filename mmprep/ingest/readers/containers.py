"""The table of containers (file types), and detecting a file's: by content, then by name."""

import os.path
import re
from collections.abc import Collection
from dataclasses import replace

from mmprep import storage
from mmprep.errors import SettingsError
from mmprep.ingest.readers import kaldi, spooled
from mmprep.ingest.readers.arrow import ARROW, arrow_columns, is_arrow
from mmprep.ingest.readers.base import AnnotationFile, Container, value_or_error
from mmprep.ingest.readers.coco import COCO
from mmprep.ingest.readers.delimited import DELIMITED, DELIMITERS, column_names, find_header
from mmprep.ingest.readers.excel import EXCEL, WORKBOOKS
from mmprep.ingest.readers.foreign import UNKNOWN_BINARY, foreign_format
from mmprep.ingest.readers.json_files import (
    JSON_DOCUMENT,
    JSON_LINES,
    JSON_RECORD,
    find_layout,
    non_json_hint,
    parse_json,
)
from mmprep.ingest.readers.lhotse import LHOTSE, manifest_kind
from mmprep.ingest.readers.lines import TEXT
from mmprep.ingest.readers.parquet import PARQUET, parquet_columns
from mmprep.ingest.readers.pickles import PICKLE
from mmprep.ingest.readers.stream import FileStream
from mmprep.ingest.readers.tars import TAR, is_tar
from mmprep.ingest.settings import IngestSettings

CONTAINERS: dict[str, Container] = {
    "json": JSON_DOCUMENT,
    "json_record": JSON_RECORD,
    "coco": COCO,
    "jsonl": JSON_LINES,
    "csv": DELIMITED,
    "excel": EXCEL,
    "parquet": PARQUET,
    "arrow": ARROW,
    "spooled": spooled.SPOOLED,
    "txt": TEXT,
    "scp": kaldi.SCP,
    "segments": kaldi.SEGMENT_LINES,
    "lhotse": LHOTSE,
    "keyed_text": kaldi.KEYED_TEXT,
    "tar": TAR,
    "pickle": PICKLE,
}
_JSON = ("json", "jsonl", "ndjson")
SUFFIXES = (*_JSON, "csv", "tsv", "parquet", "arrow", "txt", "scp", "tar", "tgz", "pkl", "pickle")
"""Of the files that are read from a folder."""

_OPENS_JSON = re.compile(rb'\s*(\[\s*){0,2}\{\s*"')


def annotation_suffix(path: str) -> str:
    """
    >>> annotation_suffix("a.b/train.JSONL.gz")
    'jsonl'
    """
    return os.path.splitext(re.sub(r"\.(gz|zstd?)$", "", path.lower()))[1][1:]


def recognise(
    name: str, path: str, settings: IngestSettings, wanted: Collection[str]
) -> AnnotationFile:
    """`wanted` are the columns that --column names."""
    stream, suffix = FileStream.of(path), annotation_suffix(name)
    head = stream.head(1024)
    if head.startswith(b"PAR1") or is_arrow(head):
        kind, columns = ("Arrow", arrow_columns) if is_arrow(head) else ("Parquet", parquet_columns)
        if stream.compression:
            raise SettingsError(f"{name} is {kind} inside {stream.compression}; unpack it")
        return AnnotationFile(name, stream, kind.lower(), columns=columns(path))
    if head.startswith(spooled.MAGIC):
        return AnnotationFile(name, stream, "spooled")
    if is_tar(head) or (suffix == "tar" and head and not head.strip(b"\0")):
        return AnnotationFile(name, stream, "tar", layout=settings.encoding)
    if re.match(rb"\x80[\2-\5]", head) or suffix in ("pkl", "pickle"):
        if not settings.allow_pickle:
            raise SettingsError(f"{name} is a pickle; add --allow-pickle to read its plain data")
        return AnnotationFile(name, stream, "pickle")
    if suffix in WORKBOOKS and head.startswith(b"PK"):
        return AnnotationFile(name, stream, "excel")
    is_text = suffix == "txt" and settings.format == "text"
    if not is_text and (what := foreign_format(head, suffix)):
        raise SettingsError(f"{name} is {what}")
    text = AnnotationFile(name, stream.as_text(settings.encoding), "txt")
    return _text(text, suffix, settings, wanted)


def _text(
    source: AnnotationFile, suffix: str, settings: IngestSettings, wanted: Collection[str]
) -> AnnotationFile:
    name, head = source.name, source.stream.head()
    controls = len(re.findall(rb"[\0-\x08\x0e-\x1a]", head[:1024]))
    if controls > 4 + len(head[:1024]) // 64:
        raise SettingsError(f"{name} is {UNKNOWN_BINARY}")
    if not head.strip() or (suffix == "txt" and settings.format == "text"):
        return source
    if suffix in _JSON or _OPENS_JSON.match(head):
        source = _json(source, head)
        return replace(source, half=manifest_kind(source, head))
    folder, base = os.path.split(name)
    if suffix == "scp" or (
        base == kaldi.SEGMENTS and storage.exists(storage.join(folder, kaldi.SOUNDS))
    ):
        return kaldi.with_its_folder(source, settings.encoding)
    if base == kaldi.TRANSCRIPTS and any(n.endswith(".scp") for n in storage.names_in(folder)):
        return replace(source, container="keyed_text")
    tabbed = suffix == "tsv" and b"\t" in head
    given = (settings.delimiter or "").replace("\\t", "\t")
    header = find_header(head, wanted, given or ("\t" if tabbed else DELIMITERS))
    # Excel saves "Unicode text" as a .txt with tabs. Prose has commas, and words such as "video".
    telling = header.delimiter in "\t|" or header.known == len(header.names) or suffix != "txt"
    is_table = telling and header.fit >= 0.5 and (header.known > 1 or not header.lines)
    if suffix in ("csv", "tsv") or given or is_table or (wanted and header.known):
        notes = (("line(s) above a table's header, skipped", header.titles),)
        columns = column_names(header, name)
        return replace(source, container="csv", layout=header, columns=columns, notes=notes)
    if suffix not in ("txt", ""):
        raise SettingsError(
            f"{name} is neither JSON nor a table with known columns; rename it to .csv if it is a "
            "table, or to .txt if each line is a text"
        )
    return source


def _json(source: AnnotationFile, head: bytes) -> AnnotationFile:
    first, *others = [line for line in head.splitlines()[:100] if line.strip()] or [b""]
    whole = [
        line[:1] in b"[{" and isinstance(value_or_error(parse_json, line), dict | list)
        for line in others
    ]
    # No JSON document has two whole values in a row, so at worst the first line is broken.
    if whole[:2] != [True, True] and head.lstrip()[:1] in b"[{":
        if isinstance(found := find_layout(head), str):
            return replace(source, container=found)
        return replace(source, container="json", layout=found)
    if not any(whole) or (sum(whole) == 1 and others[0][:1] == b"["):
        text = first[:60].decode(errors="replace")
        raise SettingsError(
            f"{source.name}:1: {non_json_hint(text) or 'this is '}not JSON: {text!r}; "
            "make the file begin with its first bracket or brace"
        )
    return replace(source, container="jsonl")
