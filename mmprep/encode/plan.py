"""Dividing the samples into parts of similar work, from their media's counts and sizes alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mmprep import storage
from mmprep.format.manifest import File, IngestManifest
from mmprep.format.media_store import ENTRY
from mmprep.format.samples import read_media_work
from mmprep.jobs.stage import Growth, StagePlan
from mmprep.jobs.tally import Tally, spread_rows
from mmprep.media.cache import Stock

# Rough milliseconds. A sample's text counts as 1.
_COST = {"image": 30, "video": 150, "audio": 15, "tensor": 15}
_VIDEO_BYTES_A_MILLISECOND = 4000
_UNKNOWN_VIDEO_BYTES = 2_400_000
# Megabytes that an item seldom passes. Again the text counts as 1.
_LARGE = {"image": 64, "video": 3000, "audio": 64, "tensor": 1000}
_LEAST_WORK = 1000
_MOST_WORK = 30_000
"""A part is what an interruption loses, and what the last worker is left alone with."""
_PARTS_WANTED = 256
_TRIAL_PART = 8


@dataclass(frozen=True)
class Supplies:
    """What a task is told of the work that is there already."""

    stock: Stock
    fingerprints: NDArray[np.bytes_] | None = None
    """Of its samples, if they were surveyed."""
    counts: NDArray[Any] | None = None
    documents: pa.Table | None = None
    """The index rows of the documents to take over, so many for each sample."""
    paths: Mapping[int, str] = field(default_factory=dict)
    """What their `part` stands for."""


_NO_SUPPLIES = Supplies(Stock({}, np.zeros(0, ENTRY)))


@dataclass(frozen=True)
class EncodePart:
    number: int
    path: str
    rows: Sequence[int]
    table: File | None = None
    """The manifest's entry for `path`. A trial has none, as it reads a few rows of many tables."""
    supplies: Supplies = _NO_SUPPLIES

    @property
    def count(self) -> int:
        return len(self.rows)


@dataclass(frozen=True)
class SharedMedia:
    """Media that the samples of several parts show, to be decoded before those."""

    samples: Sequence[EncodePart]
    """Some that show it."""
    sources: NDArray[np.uint64]
    supplies: Supplies = _NO_SUPPLIES

    @property
    def count(self) -> int:
        return sum(part.count for part in self.samples)


EncodeWork = EncodePart | SharedMedia


def chosen_rows(manifest: IngestManifest, limit: int | None) -> list[tuple[File, int]]:
    """The tables that hold the first `limit` samples, and how many each."""
    chosen, left = [], limit or manifest.counts.kept
    for part in manifest.parts:
        if count := min(left, part.count or 0):
            chosen.append((part, count))
            left -= count
    return chosen


def plan_encoding(
    folder: str, manifest: IngestManifest, seed: int, limit: int | None, remedy: str
) -> StagePlan[EncodeWork]:
    """Of the first `limit` samples. `remedy` says how to get a smaller output."""
    tables = {storage.join(folder, part.name): part for part in manifest.parts}
    counts = {storage.join(folder, t.name): count for t, count in chosen_rows(manifest, limit)}

    def weigh(path: str) -> tuple[Any, int]:
        media, video_bytes = read_media_work(path, tables[path].count)
        cost = _costs(media, video_bytes)[: counts[path]]
        return cost, counts[path] + sum(
            _LARGE[kind] * int(items[: counts[path]].sum()) for kind, items in media.items()
        )

    weighed = list(storage.each(weigh, counts, folder))
    return StagePlan(
        _parts(dict(zip(counts, (cost for cost, _ in weighed), strict=True)), tables),
        "samples",
        partial(_sample_parts, counts, seed),
        Tally(unselected=manifest.counts.kept - sum(counts.values())),
        growth=Growth(10**6 * sum(most for _, most in weighed), remedy),
    )


def _costs(media: Mapping[str, Any], video_bytes: Any) -> Any:
    """A video's entry in `_COST` is the least that it takes."""
    costs = {kind: _COST[kind] * items.astype(np.int64) for kind, items in media.items()}
    guess = media["video"].astype(np.int64) * _UNKNOWN_VIDEO_BYTES
    decoding = np.where(video_bytes > 0, video_bytes, guess) // _VIDEO_BYTES_A_MILLISECOND
    costs["video"] = np.maximum(costs["video"], decoding)
    return 1 + sum(costs.values())


def _parts(costs: Mapping[str, Any], tables: Mapping[str, File]) -> list[EncodePart]:
    # Capped, so that a few long videos do not make the other samples' parts larger.
    total = sum(int(np.minimum(cost, _MOST_WORK).sum()) for cost in costs.values())
    work = min(max(total // _PARTS_WANTED, _LEAST_WORK), _MOST_WORK)
    parts: list[EncodePart] = []
    for path, cost in costs.items():
        bucket = (np.cumsum(cost) - cost) // work
        starts = np.flatnonzero((np.diff(bucket, prepend=-1) > 0) | (cost >= work)).tolist()
        for start, stop in pairwise([*starts, len(bucket)]):
            parts.append(EncodePart(len(parts), path, range(start, stop), tables[path]))
    return parts


def _sample_parts(counts: Mapping[str, int], seed: int, many: int) -> list[EncodePart]:
    """Given the samples of each table."""
    paths, parts = list(counts), list[EncodePart]()
    for table, rows in spread_rows(list(counts.values()), many, seed):
        for start in range(0, len(rows), _TRIAL_PART):
            parts.append(EncodePart(len(parts), paths[table], rows[start : start + _TRIAL_PART]))
    return parts
