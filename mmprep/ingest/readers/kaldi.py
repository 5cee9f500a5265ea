"""Kaldi's tables: a `.scp` list of sounds, and the file `text` beside it with their transcripts."""

import os.path
from functools import lru_cache

from mmprep import storage
from mmprep.ingest.readers.base import AnnotationFile
from mmprep.ingest.readers.lines import by_line
from mmprep.ingest.readers.stream import FileStream
from mmprep.ingest.values import bad_record, decode_text

TRANSCRIPTS = "text"


def transcripts_beside(path: str, encoding: str | None) -> FileStream | None:
    beside = storage.join(os.path.dirname(path), TRANSCRIPTS)
    return None if storage.file_size(beside) is None else FileStream.of(beside).as_text(encoding)


def _entry(line: bytes) -> tuple[bytes, bytes]:
    key, *rest = line.split(maxsplit=1)
    return key, b"".join(rest).strip()


@lru_cache(1)
def _transcripts(stream: FileStream) -> dict[bytes, bytes]:
    return dict(_entry(line) for line in stream.whole().splitlines() if line.strip())


def _sound(line: bytes, source: AnnotationFile) -> dict[str, str]:
    key, path = _entry(line)
    if not path or path.endswith(b"|"):
        raise bad_record(
            "a line needs a key, then a file or ARCHIVE:OFFSET. Commands are never run; "
            "save their sounds as files"
        )
    record = {"id": decode_text(key), "audio": decode_text(path)}
    if source.layout and (text := _transcripts(source.layout).get(key)):
        record["text"] = decode_text(text)
    return record


SCP = by_line(_sound)
KEYED_TEXT = by_line(
    lambda line, _: dict(zip(("id", "text"), map(decode_text, _entry(line)), strict=True))
)
