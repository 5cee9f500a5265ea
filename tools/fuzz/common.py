"""Drawing texts, damaging bytes, and reading a file as `ingest` does."""

from collections.abc import Sequence
from pathlib import Path
from random import Random
from typing import Any

from mmprep.errors import RunError, SettingsError
from mmprep.ingest.readers import stream
from mmprep.ingest.readers.containers import CONTAINERS, recognise
from mmprep.ingest.settings import IngestSettings

_SETTINGS = IngestSettings()


def text(draw: Random, signs: Sequence[str], longest: int = 6) -> str:
    return "".join(draw.choices(signs, k=draw.randint(0, longest)))


def damaged(draw: Random, data: bytes, signs: Sequence[bytes], start: int = 0) -> bytes:
    """With a few bytes after `start` cut, added, replaced or repeated, or without its end."""
    for _ in range(draw.choice([1, 1, 2, 4])):
        at = draw.randint(min(start, len(data)), len(data))
        end, sign = at + draw.choice([1, 1, 2, 9]), draw.choice(signs)
        middle, rest = draw.choice([(b"", end), (sign, at), (sign, at + 1), (data[at:end], at)])
        data = data[:at] if draw.random() < 0.1 else data[:at] + middle + data[rest:]
    return data


def read(draw: Random, path: Path, data: bytes) -> list[tuple[int, Any]] | None:
    """The numbered records, or None if the file is refused. Small blocks end anywhere."""
    path.write_bytes(data)
    usual, stream.BLOCK_BYTES = stream.BLOCK_BYTES, draw.choice([1, 3, 7, 40, 1 << 16])
    stream.BLOCK_BYTES = max(stream.BLOCK_BYTES, len(data) // 60)
    try:
        source = recognise(str(path), str(path), _SETTINGS, ())
        container, records = CONTAINERS[source.container], []
        for chunk in [chunk for chunk in container.chunks(source) if chunk.count]:
            found = list(container.read(chunk, range(chunk.count)))
            assert len(found) == chunk.count, f"{len(found)} of {chunk.count} records in {data!r}"
            records += found
        return records
    except (SettingsError, RunError):
        return None
    finally:
        stream.BLOCK_BYTES = usual
