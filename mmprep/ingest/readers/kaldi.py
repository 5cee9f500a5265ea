"""Kaldi's data folders: a `.scp` list of sounds, and beside it `text` and `segments`.

With `segments`, its lines are the records. Without it, those of the list are.
"""

import os.path
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from mmprep import storage
from mmprep.errors import SettingsError
from mmprep.ingest.readers.base import AnnotationFile, Chunk, Container
from mmprep.ingest.readers.lines import by_line
from mmprep.ingest.readers.stream import FileStream
from mmprep.ingest.values import bad_record, brief, decode_text

SOUNDS, TRANSCRIPTS, SEGMENTS, LANGUAGES = "wav.scp", "text", "segments", "utt2lang"
FEATURES = ("feats.scp", "cmvn.scp", "vad.scp")
TABLES = re.compile(r"text|segments|(utt|spk|reco)2\w+|frame_shift|feats_type|audio_format|stm|glm")
"""The files of a data folder besides its lists."""
_SECONDS = rb"(\d{1,9}\.?\d*(?:[eE]-?\d\d?)?|\.\d+)"
_SEGMENT = re.compile(rb"(\S+)\s+%b\s+(?:-1(?:\.0*)?|%b)(?:\s+(\d{1,3}))?" % (_SECONDS, _SECONDS))


@dataclass(frozen=True)
class KaldiFolder:
    sounds: FileStream
    transcripts: FileStream | None
    languages: FileStream | None


def with_its_folder(source: AnnotationFile, encoding: str | None) -> AnnotationFile:
    """From a `.scp` list, or the `segments` of a `wav.scp`."""

    def beside(name: str) -> FileStream | None:
        if storage.file_size(path := storage.join(folder, name)) is not None:
            return FileStream.of(path).as_text(encoding)
        if storage.in_zip(source.name) and storage.exists(storage.join(named_folder, name)):
            raise SettingsError(f"{source.name} is read with the {name} beside it; unpack them")
        return None

    folder, (named_folder, name) = os.path.dirname(source.stream.path), os.path.split(source.name)
    sounds = (beside(SOUNDS) if name == SEGMENTS else None) or source.stream
    layout = KaldiFolder(sounds, beside(TRANSCRIPTS), beside(LANGUAGES))
    others = tuple(table for table in (layout.transcripts, layout.languages) if table)
    if name in FEATURES or not (segments := beside(SEGMENTS)):
        return replace(source, container="scp", layout=layout, beside=others)
    name = storage.join(named_folder, SEGMENTS)
    return AnnotationFile(name, segments, "segments", layout, beside=(sounds, *others))


def _entry(line: bytes) -> tuple[bytes, bytes]:
    words = line.split(None, 1)
    return words[0], words[1].strip() if len(words) > 1 else b""


@lru_cache(3)
def _table(stream: FileStream) -> dict[bytes, bytes | None]:
    """None for a key that has two values."""
    table: dict[bytes, bytes | None] = {}
    for key, value in map(_entry, filter(bytes.strip, stream.whole().splitlines())):
        if table.setdefault(key, value) != value:
            table[key] = None
    return table


def _look_up(key: bytes, stream: FileStream) -> bytes:
    if (value := (table := _table(stream)).get(key)) is None:
        problem = "two different lines" if key in table else "no line"
        raise bad_record(f"{stream.path} has {problem} for {brief(decode_text(key))}; give it one")
    return value


def _utterance(key: bytes, path: bytes, folder: KaldiFolder) -> dict[str, Any]:
    if not path or path.endswith(b"|"):
        raise bad_record(
            f"a line of {os.path.basename(folder.sounds.path)} needs a key, then a file or "
            "ARCHIVE:OFFSET. Commands are never run; save their sounds as files"
        )
    record = {"id": decode_text(key), "audio": decode_text(path)}
    if folder.transcripts and (text := _look_up(key, folder.transcripts)):
        record["text"] = decode_text(text)
    if folder.languages and key in _table(folder.languages):
        record["language"] = decode_text(_look_up(key, folder.languages))
    return record


def _segment(line: bytes, source: AnnotationFile) -> dict[str, Any]:
    key, rest = _entry(line)
    if not (match := _SEGMENT.fullmatch(rest)):
        raise bad_record(
            f"{brief(decode_text(line))} is not UTTERANCE RECORDING START END, in seconds; "
            "correct it"
        )
    recording, start, end, channel = match.groups()
    record = _utterance(key, _look_up(recording, source.layout.sounds), source.layout)
    record["clip"] = [float(start), end and float(end)]
    return record | {"channel": int(channel)} if channel else record


def first_path(source: AnnotationFile) -> str:
    """Of a sound or an archive, as the list spells it."""
    _, path = _entry(next(filter(bytes.strip, source.layout.sounds.head().splitlines()), b"?"))
    return re.sub(r":\d+$", "", path.decode(errors="replace"))


def _counting_unused(lines: Container) -> Container:
    """The other files' lines that no record refers to are counted for the summary."""

    def chunks(source: AnnotationFile) -> Iterator[Chunk]:
        folder: KaldiFolder = source.layout
        data = source.stream.whole().splitlines() if source.beside else []
        notes = []
        for stream in source.beside:
            place = int(stream == folder.sounds)  # Of a line's word that is that file's key.
            words = (line.split(None, place + 1) for line in data)
            unused = _table(stream).keys() - {line[place] for line in words if len(line) > place}
            notes.append((f"line(s) of {stream.path} that no utterance uses", len(unused)))
        yield from lines.chunks(replace(source, notes=tuple(notes)))

    return Container(chunks, lines.read)


SCP = _counting_unused(by_line(lambda line, source: _utterance(*_entry(line), source.layout)))
SEGMENT_LINES = _counting_unused(by_line(_segment))
KEYED_TEXT = by_line(
    lambda line, _: dict(zip(("id", "text"), map(decode_text, _entry(line)), strict=True))
)
