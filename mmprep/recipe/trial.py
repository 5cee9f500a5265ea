"""Trying a stage on a few records, and from that the bytes of the whole."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mmprep import storage
from mmprep.format.encoded import index_name, read_index
from mmprep.format.manifest import DENSE_PARTS, Manifest
from mmprep.format.measures import measures_name
from mmprep.format.samples import SampleTable, read_samples
from mmprep.format.tables import dump_table, read_table
from mmprep.ingest.stage import IngestStage
from mmprep.jobs.progress import Progress
from mmprep.jobs.run import run_trial
from mmprep.jobs.stage import Stage
from mmprep.pack.catalogue import SAMPLE, openings
from mmprep.pack.mixture import Input
from mmprep.pack.plan import beside_tokens, row_bytes
from mmprep.pack.settings import PackSettings

_TRIED = 50
_TRIED_WITH_A_FILTER = 1000
_INDEXES_READ = 64
_SIZES = ["size", "head_size", "media_items"]
_DESCRIPTION = 1536
"""About the bytes that the media store keeps of an item beside its tensors."""
_MOST_COMPARED = 100_000
_MOST_MOVED = 256e6
"""Bytes of media that a longer trial of ingest may write."""


class _Listener(Progress):
    def __init__(self) -> None:
        self.advice: list[str] = []

    def advise(self, lines: list[str]) -> None:
        self.advice += lines


@dataclass(frozen=True)
class TrialOutput:
    """An output in which each record stands for `scale` records."""

    folder: str
    manifest: Manifest
    scale: float
    advice: Sequence[str] = ()


def try_stage(stage: Stage[Any, Any], folder: str, scale: float = 1) -> TrialOutput:
    """`scale` is that of the stage's input."""
    records = _TRIED_WITH_A_FILTER if getattr(stage.settings, "where", ()) else _TRIED
    manifest, each = run_trial(stage, folder, records, heard := _Listener())
    return TrialOutput(folder, manifest, scale * each, heard.advice)


def try_more(stage: IngestStage, tried: TrialOutput) -> TrialOutput:
    """Only many samples show which have changed, and which share their media."""
    counts, files = tried.manifest.counts, tried.manifest.indexes
    moved = sum(file.size for file in files) / counts.read
    records = int(min(_MOST_COMPARED, _MOST_MOVED / max(moved, 1)))
    if tried.scale == 1 or records <= counts.read or stage.fetches:
        return tried
    manifest, each = run_trial(stage, folder := f"{tried.folder}-more", records, Progress())
    return TrialOutput(folder, manifest, each)


def samples_bytes(tried: TrialOutput) -> float:
    """The samples go into one table, since a table's own bytes do not grow with them."""
    table, files = SampleTable(), tried.manifest.parts + tried.manifest.indexes
    for part in tried.manifest.parts:
        path = storage.join(tried.folder, part.name)
        table.add(list(read_samples(path, range(part.count or 0))), {})
    empty, media = len(SampleTable().dump()), sum(file.size for file in files if not file.count)
    return empty + (len(table.dump()) - empty + media) * tried.scale


def encoded_bytes(tried: TrialOutput, distinct_share: float) -> float:
    """Given the share of the samples' media that is no repeat."""
    if not (parts := tried.manifest.parts):
        return 0
    index, measures = (
        pa.concat_tables(read_table(storage.join(tried.folder, name(p.name))) for p in parts)
        for name in (index_name, measures_name)
    )
    whole, heads, items = (int(index[name].to_numpy().sum()) for name in _SIZES)
    listings = sum(
        len(dump_table(table)) - len(dump_table(table[:1])) for table in (index, measures)
    )
    return (
        heads + listings + (whole - heads + _DESCRIPTION * items) * distinct_share
    ) * tried.scale


def shards_bytes(
    mixture: Sequence[tuple[Input, float]], settings: PackSettings, growth: Mapping[str, float]
) -> float:
    """Given each input and its scale. Rows are taken to be full, unless each holds one sample.

    `growth` multiplies the media of some inputs, by their folders.
    """
    total, weights = 0.0, sum(source.weight for source, _ in mixture if not source.held_out)
    for source, scale in mixture:
        if source.weight:
            size, tokens = (
                scale * value for value in _once(source, settings, growth.get(source.folder, 1))
            )
            share = settings.validation if source.validation is None else source.validation
            held = 1 if source.held_out else share
            uses = source.weight * (1 - held)
            if settings.token_budget and not source.held_out:
                uses = settings.token_budget * source.weight / weights / max(tokens, 1)
            total += size * (uses + held)
    return total


def _some_documents(source: Input) -> tuple[dict[str, NDArray[Any]], float]:
    """Columns of an input's index, and the number of documents that each row stands for.

    `opens` marks the first document of each sample.
    """
    every, names = source.manifest.parts, ["length", "size", "head_size"]
    parts = every[:: math.ceil(len(every) / _INDEXES_READ)]
    tables = [read_index(source.folder, part, [*names, "group"]) for part in parts]
    columns = {name: np.concatenate([t[name].to_numpy() for t in tables]) for name in names}
    columns["opens"] = np.concatenate([openings(t["group"]) == SAMPLE for t in tables])
    return columns, sum(part.count or 0 for part in every) / len(columns["length"])


def _sample_lengths(columns: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
    """A pair must fit into one row, so it is as long as both its documents."""
    return np.add.reduceat(columns["length"], np.flatnonzero(columns["opens"]))


def some_lengths(source: Input) -> tuple[NDArray[Any], float]:
    """Of some of an input's samples, and the number that each stands for."""
    columns, scale = _some_documents(source)
    return _sample_lengths(columns), scale


def _once(source: Input, settings: PackSettings, growth: float) -> tuple[float, float]:
    """The bytes and the tokens of one pass over an input."""
    model, (columns, scale) = source.manifest.model, _some_documents(source)
    length, size, heads = columns["length"], columns["size"], columns["head_size"]
    if (growth := growth * (settings.media == "copy")) != 1:
        size = heads + (size - heads) * growth
    fits = (_sample_lengths(columns) <= settings.seq_len) | (settings.overlong != "reject")
    kept = fits[columns["opens"].cumsum() - 1]
    tokens = int(length[kept].sum(dtype=np.int64))
    padded = tokens + int(kept.sum()) * (settings.align - 1) / 2
    alone = settings.layout == "rows" or model.generation
    rows = int(fits.sum()) if alone else padded / settings.seq_len
    copied = beside_tokens(size[kept], length[kept], DENSE_PARTS in source.manifest.requires, model)
    return scale * (copied + rows * row_bytes(settings.seq_len, model)), scale * tokens
