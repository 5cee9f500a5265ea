"""A pass over the samples that decodes nothing: their fingerprints, and which files they show."""

import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from itertools import islice
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mmprep import storage
from mmprep.format.identity import own_id
from mmprep.format.manifest import File, read_listed
from mmprep.format.media_store import KEY
from mmprep.format.samples import read_samples
from mmprep.jobs.local_engine import in_processes
from mmprep.media.versions import key_of, source_of, version_of
from mmprep.models.budgets import record_budgets
from mmprep.sample import Sample

USE = np.dtype([("sample", "<i8"), ("source", "<u8"), ("setting", "<u4")])
"""Of each media item of each sample. Uses with one `setting` mostly get one geometry."""
_BATCH = 1024
_WORTH_A_PROCESS = 25_000
"""Samples that take about as long as one takes to start."""


@dataclass(frozen=True)
class Survey:
    """Of some samples, numbered from 0."""

    fingerprints: NDArray[np.bytes_]
    uses: NDArray[np.void]
    version: str
    """Changes when a media file does."""
    newest: str
    modified: int
    """The file that was written last, and when. Empty if there is none, or none can be found."""

    @classmethod
    def joined(cls, surveys: Iterable[Self]) -> Self:
        fingerprints, uses, count = [np.zeros(0, KEY)], [np.zeros(0, USE)], 0
        versions, newest = [], (-1, "")
        for survey in surveys:
            fingerprints.append(survey.fingerprints)
            uses.append(survey.uses.copy())
            uses[-1]["sample"] += count
            count += len(survey.fingerprints)
            versions.append(survey.version)
            newest = max(newest, (survey.modified, survey.newest))
        arrays = np.concatenate(fingerprints), np.concatenate(uses)
        return cls(*arrays, key_of(versions), newest[1], newest[0])

    def dump(self) -> bytes:
        np.savez(buffer := io.BytesIO(), **vars(self))
        return buffer.getvalue()

    @classmethod
    def load(cls, data: bytes) -> Self:
        saved = np.load(io.BytesIO(data))
        values: list[Any] = [saved[field.name] for field in fields(cls)]
        return cls(*(value if value.ndim else value.item() for value in values))


def distinct_share(uses: NDArray[np.void]) -> float:
    return len(np.unique(uses["source"])) / max(len(uses), 1)


def survey_tables(
    folder: str, locations: tuple[str, ...], tables: Sequence[tuple[File, int]], most_processes: int
) -> Survey:
    """Of so many samples of each table. URLs are asked for only under `locations`."""
    parts = [_TableStart(*table) for table in tables]
    survey = partial(_survey_table, folder, locations)
    worth = sum(part.count for part in parts) // _WORTH_A_PROCESS
    if (processes := min(most_processes, len(parts), worth)) > 1:
        return Survey.joined(in_processes(survey, parts, processes))
    return Survey.joined(map(survey, parts))


@dataclass(frozen=True)
class _TableStart:
    table: File
    count: int


def _survey_table(folder: str, locations: tuple[str, ...], rows: _TableStart) -> Survey:
    path = storage.join(folder, rows.table.name)
    samples = read_samples(path, range(rows.count), read_listed(folder, rows.table))
    batches = iter(lambda: list(islice(samples, _BATCH)), [])
    return Survey.joined(_survey(batch, partial(_version, locations)) for batch in batches)


def _version(locations: tuple[str, ...], path: str) -> storage.MediaVersion:
    return version_of(path) if storage.is_allowed(path, locations) else storage.MediaVersion("")


def _survey(samples: Sequence[Sample], version: Callable[[str], storage.MediaVersion]) -> Survey:
    paths = list(dict.fromkeys(f.path for s in samples for f in s.files() if not f.digest))
    slowest = next(filter(storage.is_remote, paths), "")
    found = dict(zip(paths, storage.each(version, paths, slowest), strict=True))
    uses = []
    for number, sample in enumerate(samples):
        if media := list(sample.media()):
            shape = [item.kind for item in media], sample.extra and record_budgets(sample)
            setting = storage.crc32(repr(shape).encode())
            uses += [(number, source_of(item, sample.source), setting) for item in media]
    fingerprints = [fingerprint_of(sample, found) for sample in samples]
    modified, newest = max(((v.modified, p) for p, v in found.items() if v.tag), default=(-1, ""))
    tags = key_of([known.tag for known in found.values()])
    return Survey(np.array(fingerprints, KEY), np.array(uses, USE), tags, newest, modified)


def fingerprint_of(sample: Sample, versions: Mapping[str, storage.MediaVersion]) -> bytes:
    """Of all that its documents follow from, but for its place in its file.

    It takes from the sample where ingest has put any media that it moved.
    """
    tags = []
    for file in sample.files():
        if file.digest:
            file.path, file.offset = "", None
        else:
            tags.append(versions[file.path].tag)
    turns = sample.messages, sample.chosen, sample.rejected, sample.loss_weight
    return key_of([own_id(sample), sample.source, turns, sample.tools, sample.extra, tags]).encode()
