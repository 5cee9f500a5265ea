"""lhotse's supervisions, each joined to its recording in another file. Cuts are a dialect."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from mmprep.errors import BadSample, RunError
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
    transforms = recording.get("transforms") or []
    for transform in transforms if isinstance(transforms, list) else [transforms]:
        # Every sound is resampled for its model anyway.
        if (
            name := transform.get("name") if isinstance(transform, dict) else transform
        ) != "Resample":
            raise bad_record(
                f"the recording {brief(key)} has the transform {brief(name)}, which is not "
                "applied; save its sound as a file, or use the manifests from before that"
            )
    record |= _sound(recording, record.pop("channel", 0))
    if start or not is_number(whole := recording.get("duration")) or duration < whole:
        record["clip"] = [start, round(start + duration, 8)]
    return record


def _sound(recording: dict[str, Any], channel: Any) -> dict[str, Any]:
    """The fields for these channels. Each of a recording's sources holds some of its channels."""
    wanted = channel if isinstance(channel, list) else [channel]
    listed = recording.get("sources")
    sources = [
        source
        for source in (listed if isinstance(listed, list) else [])
        if isinstance(source, dict)
        and isinstance(source.get("channels"), list)
        and any(number in source["channels"] for number in wanted)
    ]
    held, name = [n for source in sources for n in source["channels"]], brief(recording["id"])
    if not wanted or any(held.count(number) != 1 for number in wanted):
        raise bad_record(f"the recording {name} has no channel {brief(channel)}; correct it")
    for source in sources:
        if (kind := source.get("type")) not in ("file", "url"):
            raise bad_record(
                f"the recording {name} has a source of type {brief(kind)}. Only files and URLs are "
                "read, and commands are never run; save its sound as a file"
            )
    paths = [source.get("source") for source in sources]
    if len(sources) == 1 and (len(wanted) == 1 or len(wanted) == len(held)):
        fields = {"audio": paths[0]} | ({"video": paths[0]} if sources[0].get("video") else {})
        return fields | {"channel": held.index(wanted[0])} if len(wanted) < len(held) else fields
    if len(sources) == len(held) and not any(source.get("video") for source in sources):
        return {"audio_filepath": paths}  # NeMo's form of a recording with a file a channel.
    raise bad_record(
        f"the channels {brief(channel)} of the recording {name} are neither one channel nor whole "
        "files; choose one"
    )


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
