"""lhotse's supervisions, each joined to its recording in another file. Cuts are a dialect."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from mmprep.errors import BadSample, RunError
from mmprep.ingest.dialects.lhotse import recording_fields, task_fields
from mmprep.ingest.readers.base import (
    AnnotationFile,
    Chunk,
    Container,
    NumberedRecord,
    value_or_error,
)
from mmprep.ingest.readers.json_files import JSON_DOCUMENT, JSON_LINES, JSON_RECORD
from mmprep.ingest.values import bad_record, brief, is_number

_JSON = {"json": JSON_DOCUMENT, "json_record": JSON_RECORD, "jsonl": JSON_LINES}
_SUPERVISION = {"id", "recording_id", "start", "duration"}
_SUPERVISION_MAY = {"channel", "text", "language", "speaker", "gender", "custom", "alignment"}
_RECORDING = {"id", "sources", "sampling_rate", "duration"}
_RECORDING_MAY = {"num_samples", "channel_ids", "transforms"}


@dataclass(frozen=True)
class LhotseJoin:
    supervisions: AnnotationFile
    recordings: tuple[AnnotationFile, ...]


def _records(source: AnnotationFile) -> Iterator[NumberedRecord]:
    container = _JSON[source.container]
    for chunk in (chunk for chunk in container.chunks(source) if chunk.count):
        yield from container.read(chunk, range(chunk.count))


def _first(source: AnnotationFile) -> dict[str, Any]:
    try:
        _, record = next(_records(source), (0, None))
    except RunError:  # Reading it will say so.
        return {}
    return record if isinstance(record, dict) else {}


def manifest_kind(source: AnnotationFile, head: bytes) -> str | None:
    if source.container not in _JSON or not re.search(rb'"(recording_id|sources)"', head[:4096]):
        return None
    keys = _first(source).keys()
    if keys >= _RECORDING and keys <= _RECORDING | _RECORDING_MAY:
        return "recordings"
    if keys >= _SUPERVISION and keys <= _SUPERVISION | _SUPERVISION_MAY:
        return "supervisions"
    return None


def joined(supervisions: AnnotationFile, recordings: Sequence[AnnotationFile]) -> AnnotationFile:
    layout, beside = LhotseJoin(supervisions, tuple(recordings)), [r.stream for r in recordings]
    return replace(supervisions, container="lhotse", layout=layout, beside=tuple(beside))


def first_path(source: AnnotationFile) -> str:
    match _first(source.layout.recordings[0]):
        case {"sources": [{"source": str(path)}, *_]}:
            return path
    return ""


@lru_cache(1)
def _recordings(sources: tuple[AnnotationFile, ...]) -> dict[str, dict[str, Any] | None]:
    """By id. None for an id that has two recordings."""
    found: dict[str, dict[str, Any] | None] = {}
    for source in sources:
        for number, record in _records(source):
            if not (isinstance(record, dict) and "id" in record):
                cause = record if isinstance(record, BadSample) else "a recording needs an 'id'"
                raise RunError(f"{source.name}:{number}: {cause}")
            if found.setdefault(key := str(record["id"]), record) != record:
                found[key] = None
    return found


def _record(supervision: Any, join: LhotseJoin) -> Any:
    if isinstance(supervision, BadSample):
        return supervision
    if not (isinstance(supervision, dict) and supervision.keys() >= _SUPERVISION):
        raise bad_record(f"a supervision needs {', '.join(sorted(_SUPERVISION))}; add them")
    record, recordings = dict(supervision), _recordings(join.recordings)
    key, start, duration = (record.pop(name) for name in ("recording_id", "start", "duration"))
    if (recording := recordings.get(str(key))) is None:
        problem = "two recordings" if str(key) in recordings else "no recording"
        raise bad_record(f"{join.recordings[0].name} has {problem} {brief(key)}; give it one")
    if not (is_number(start) and is_number(duration) and start >= 0 and duration > 0):
        raise bad_record(
            f"'start' {brief(start)} and 'duration' {brief(duration)} are no stretch of the "
            "recording, in seconds; correct them"
        )
    record |= recording_fields(recording, record.pop("channel", 0))
    if start or not is_number(whole := recording.get("duration")) or duration < whole:
        record["clip"] = [start, round(start + duration, 8)]
    return task_fields([record]) | record


def _chunks(source: AnnotationFile) -> Iterator[Chunk]:
    join: LhotseJoin = source.layout
    for chunk in _JSON[join.supervisions.container].chunks(join.supervisions):
        yield replace(chunk, source=source)


def _read(chunk: Chunk, rows: Sequence[int]) -> Iterator[NumberedRecord]:
    join: LhotseJoin = chunk.source.layout
    read = _JSON[join.supervisions.container].read
    for number, supervision in read(replace(chunk, source=join.supervisions), rows):
        yield number, value_or_error(_record, supervision, join)


LHOTSE = Container(_chunks, _read)
