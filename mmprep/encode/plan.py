"""Dividing the samples into parts of similar work, from their media's counts and sizes alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from mmprep import storage
from mmprep.format.manifest import File, IngestManifest
from mmprep.format.samples import read_media_work
from mmprep.jobs.stage import Growth, StagePlan
from mmprep.jobs.tally import Tally, spread_rows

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
class EncodePart:
    number: int
    path: str
    rows: Sequence[int]
    table: File | None = None
    """The manifest's entry for `path`. A trial has none, as it reads a few rows of many tables."""

    @property
    def count(self) -> int:
        return len(self.rows)


def plan_encoding(
    folder: str, manifest: IngestManifest, seed: int, limit: int | None, remedy: str
) -> StagePlan[EncodePart]:
    """Of the first `limit` samples. `remedy` says how to get a smaller output."""
    counts, total = dict[str, int](), sum(part.count or 0 for part in manifest.parts)
    left = chosen = min(total, limit or total)
    tables = {storage.join(folder, part.name): part for part in manifest.parts}
    for path, part in tables.items():
        if count := min(left, part.count or 0):
            counts[path] = count
            left -= count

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
        Tally(unselected=total - chosen),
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
