"""From a stored document back to its sample, and to the settings that it was encoded with."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from mmprep import storage
from mmprep.errors import RunError, SettingsError
from mmprep.format.encoded import index_name
from mmprep.format.manifest import (
    MANIFEST,
    EncodeManifest,
    IngestManifest,
    Manifest,
    PackManifest,
    read_any_manifest,
    require_whole,
)
from mmprep.format.samples import read_samples
from mmprep.format.tables import read_table
from mmprep.sample import Sample

RecordKey = tuple[str, int]
"""An annotation file, and a record of it."""
_NEIGHBOURS = 1000


@dataclass(frozen=True)
class TracedSample:
    sample: Sample
    encoded: EncodeManifest
    lengths: list[int]
    """Of its documents, before any cut."""


def trace(
    folder: str, manifest: Manifest, wanted: set[RecordKey], given: Sequence[str]
) -> tuple[dict[RecordKey, list[TracedSample]], list[str]]:
    """Each record's origins, one for each input that has it, and what could not be found."""
    origins, missing = defaultdict[RecordKey, list[TracedSample]](list), list[str]()
    finder = _FolderFinder(given)
    for path, encoded in _encoded_folders(folder, manifest, finder, missing):
        if not (original := _before_precompute(path, encoded, finder)):
            missing.append(f"the output of encode that {path} was precomputed from")
            continue
        path, encoded = original
        lengths = defaultdict[RecordKey, list[int]](list)
        for part in encoded.parts:
            for _, row in _rows(storage.join(path, index_name(part.name)), wanted, "length"):
                lengths[row["source"], row["record"]].append(row["length"])
        if not lengths:
            continue
        if not (found := finder.find(encoded.inputs.get("samples"), [path, folder])):
            missing.append(f"the output of ingest that {path} was encoded from")
            continue
        assert isinstance(found[1], IngestManifest)
        for part in found[1].parts:
            table = storage.join(found[0], part.name)
            for sample in read_samples(table, [n for n, _ in _rows(table, set(lengths))]):
                key = sample.source, sample.record
                origins[key].append(TracedSample(sample, encoded, lengths[key]))
    return origins, missing


class _FolderFinder:
    """Folders can be moved, so a stage's input is known by its digest."""

    def __init__(self, given: Sequence[str]) -> None:
        self._given, self._manifest = [storage.absolute(place) for place in given], cache(_manifest)

    def find(self, digest: object, near: Sequence[str]) -> tuple[str, Manifest] | None:
        for place in self._places(near):
            if (manifest := self._manifest(place)) and manifest.digest() == digest:
                require_whole(place, manifest)
                return place, manifest
        return None

    def _places(self, near: Sequence[str]) -> Iterator[str]:
        yield from (*self._given, *near)
        for place in (*near, *self._given):
            parent = posixpath.dirname(place.rstrip("/"))
            if not parent.endswith(":"):  # A bucket has no neighbours.
                yield from (storage.join(parent, n) for n in _names(parent)[:_NEIGHBOURS])


def _names(folder: str) -> list[str]:
    try:
        return storage.names_in(folder)
    except (OSError, RunError):
        return []


def _manifest(folder: str) -> Manifest | None:
    try:
        return read_any_manifest(folder) if storage.exists(storage.join(folder, MANIFEST)) else None
    except (SettingsError, RunError, OSError):
        return None


def _encoded_folders(
    folder: str, manifest: Manifest, finder: _FolderFinder, missing: list[str]
) -> Iterator[tuple[str, EncodeManifest]]:
    if isinstance(manifest, EncodeManifest):
        yield folder, manifest
    elif isinstance(manifest, PackManifest):
        digests = manifest.inputs["encoded samples"]
        for digest, source in dict(zip(digests, manifest.sources, strict=True)).items():
            found = finder.find(digest, [source.path, folder])
            if found and isinstance(found[1], EncodeManifest):
                yield found[0], found[1]
            else:
                missing.append(f"the output of encode that was at {source.path}")


def _before_precompute(
    folder: str, manifest: EncodeManifest, finder: _FolderFinder
) -> tuple[str, EncodeManifest] | None:
    """Only the output of `encode` itself has its settings, and the digest of its samples."""
    while manifest.is_precomputed():
        found = finder.find(manifest.inputs["encoded samples"], [folder])
        if not (found and isinstance(found[1], EncodeManifest)):
            return None
        folder, manifest = found[0], found[1]
    return folder, manifest


def _rows(path: str, wanted: set[RecordKey], *more: str) -> list[tuple[int, dict[str, Any]]]:
    table = read_table(path, ["source", "record", *more])
    near = np.flatnonzero(np.isin(table["record"].to_numpy(), [record for _, record in wanted]))
    rows = zip(near.tolist(), table.take(near).to_pylist(), strict=True)
    return [(n, row) for n, row in rows if (row["source"], row["record"]) in wanted]
