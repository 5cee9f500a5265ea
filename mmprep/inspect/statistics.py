"""Measuring a folder: all of it where an index tells, and otherwise a sample, which is stated."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from mmprep import storage
from mmprep.format.encoded import read_index
from mmprep.format.manifest import EncodeManifest, File, IngestManifest, PackManifest
from mmprep.format.samples import read_samples
from mmprep.format.tables import read_table
from mmprep.inspect.blocks import Block, Histogram, Shares, Table, percent
from mmprep.inspect.lookup import KINDS, MEDIA, InspectedPack, read_pack
from mmprep.inspect.row_lengths import RowLengths, added
from mmprep.jobs.tally import spread_rows
from mmprep.sample import MEDIA_TYPES, Sample, Text

_PLACES, _RUN = 64, 64
"""Samples are read in runs, since one costs as much as its whole row group."""
_DOCUMENTS = 1000
_PACKS = 200
_PACKED_TOKENS = 1 << 23
_FILES = 12


def spread(parts: Sequence[File], many: int) -> Iterator[tuple[File, list[int]]]:
    """Rows from all over the parts: every one, if there are no more than `many`."""
    counts = [part.count or 0 for part in parts]
    return ((parts[part], rows) for part, rows in spread_rows(counts, min(many, sum(counts)), 0))


def some_samples(folder: str, manifest: IngestManifest, places: int, run: int) -> Iterator[Sample]:
    few = manifest.counts.kept <= places * run
    for part, firsts in spread(manifest.parts, places * run if few else places):
        rows = {row for first in firsts for row in range(first, min(first + run, part.count or 0))}
        yield from read_samples(storage.join(folder, part.name), sorted(rows))


def of_samples(folder: str, manifest: IngestManifest) -> list[Block]:
    files, items, having = Counter[str](), Counter[str](), Counter[str]()
    kinds, columns = list(MEDIA_TYPES), [f"{kind}s" for kind in MEDIA_TYPES]
    for part in manifest.parts:
        table = read_table(storage.join(folder, part.name), ["source", *columns])
        files.update(_by_source(table))
        counts = np.stack([table[name].to_numpy() for name in columns])
        items.update(dict(zip(kinds, counts.sum(axis=1).tolist(), strict=True)))
        having.update(dict(zip(kinds, (counts > 0).sum(axis=1).tolist(), strict=True)))
        having["text only"] += int((~counts.any(axis=0)).sum())
    total, characters, turns = files.total(), [], []
    for sample in some_samples(folder, manifest, _PLACES, _RUN):
        every_turn = [*sample.messages, *(sample.chosen or ()), *(sample.rejected or ())]
        characters.append(
            sum(len(p.text) for t in every_turn for p in t.content if isinstance(p, Text))
        )
        turns.append(len(every_turn))
    note = _sampled(len(turns), total, "samples")
    rows = [
        [name, f"{n:,}", percent(n, total), f"{items[name]:,}"] for name, n in (+having).items()
    ]
    shares = [count / total for count in (+having).values()]
    return [
        Table("Media", ["kind", "samples", "share", "items"], rows, bars=shares),
        Histogram.of("Characters of text in a sample", characters, note),
        Histogram.of("Turns in a sample", turns, note),
        *_files(files, "samples"),
    ]


def of_encoded(
    folder: str, manifest: EncodeManifest, seq_lens: Sequence[int], align: int
) -> list[Block]:
    columns = ["source", "group", "length", "targets", "media_cost", "offset", "head_size"]
    lengths, forecast, files = np.zeros((1, 1), np.int64), RowLengths(align), Counter[str]()
    targets = cost = with_media = 0
    random, drawn = np.random.default_rng(0), np.zeros((0, 4), np.int64)
    indexes = storage.each(lambda part: read_index(folder, part, columns), manifest.parts, folder)
    for number, index in enumerate(indexes):
        column = {name: index[name].to_numpy() for name in columns[2:]}
        lengths = added(lengths, column["length"], 1)
        forecast.add(index)
        files.update(_by_source(index))
        rows = np.flatnonzero(column["media_cost"])
        targets += int(column["targets"].sum())
        cost, with_media = cost + int(column["media_cost"].sum()), with_media + len(rows)
        # Each document with media draws a lot, and those with the lowest are read.
        lots, parts = random.integers(1 << 62, size=len(rows)), np.full(len(rows), number)
        places = np.column_stack([lots, parts, column["offset"][rows], column["head_size"][rows]])
        drawn = np.concatenate([drawn, places])
        if len(drawn) > _DOCUMENTS:
            drawn = drawn[drawn[:, 0].argpartition(_DOCUMENTS)[:_DOCUMENTS]]

    def media_of(place: list[int]) -> tuple[int, int]:
        row = InspectedPack.read(
            storage.join(folder, manifest.parts[place[1]].name), place[2], place[3]
        )
        return int((row.kinds == MEDIA).sum()), sum(item.cost for item in row.meta.media)

    values = np.flatnonzero(lengths[0])
    histogram = Histogram(_lengths_title(manifest), values, lengths[0, values])
    if manifest.model.generation:
        return [histogram, *_files(files, "documents")]
    seen = np.array([(0, 0), *storage.each(media_of, drawn.tolist(), folder)]).sum(axis=0).tolist()
    others = int(values @ histogram.counts) - targets
    media = min(round(seen[0] * cost / max(seen[1], 1)), others)
    note = _sampled(len(drawn), with_media, "documents with media", "Text and media are estimated")
    counts = dict(zip(KINDS, (others - media, media, targets), strict=False))
    shares = Shares("Tokens", counts, note)
    return [shares, histogram, forecast.table(seq_lens), *_files(files, "documents")]


def of_packs(folder: str, manifest: PackManifest) -> list[Block]:
    many = min(manifest.packs, _PACKS, max(_PACKED_TOKENS // manifest.seq_len, 8))
    numbers = [number * manifest.packs // many for number in range(many)]

    def measure(number: int) -> tuple[list[int], list[int]]:
        row = read_pack(folder, manifest, number)
        return row.lengths, np.bincount(row.kinds, minlength=len(KINDS)).tolist()

    lengths, kinds = zip(*storage.each(measure, numbers, folder), strict=True)
    note = _sampled(many, manifest.packs, "packs")
    histogram = Histogram.of(_lengths_title(manifest), np.concatenate(lengths), note)
    if manifest.model.generation:
        return [histogram]
    text, media, *_ = np.sum(kinds, axis=0).tolist()
    others = manifest.tokens - manifest.targets
    media = round(others * media / max(text + media, 1))
    padding = manifest.packs * manifest.seq_len - manifest.tokens
    counts = dict(zip(KINDS, (others - media, media, manifest.targets, padding), strict=True))
    estimated = _sampled(many, manifest.packs, "packs", "Text and media are estimated")
    documents = Histogram.of("Documents in a pack", list(map(len, lengths)), note)
    return [Shares("Tokens", counts, estimated), histogram, documents]


def _lengths_title(manifest: EncodeManifest | PackManifest) -> str:
    return f"Tokens in a {'first caption' if manifest.model.generation else 'document'}"


def _sampled(seen: int, total: int, what: str, opening: str = "Sampled") -> str:
    return f"{opening} from {seen:,} of the {total:,} {what}." if seen < total else ""


def _by_source(table: pa.Table) -> dict[str, int]:
    return {
        entry["values"]: entry["counts"] for entry in table["source"].value_counts().to_pylist()
    }


def _files(files: Counter[str], unit: str) -> list[Table]:
    """Nothing, if there is only one."""
    shown, total = files.most_common(_FILES), files.total()
    if len(files) > _FILES:
        shown.append((f"{len(files) - _FILES:,} more files", total - sum(n for _, n in shown)))
    rows = [[name, f"{count:,}", percent(count, total)] for name, count in shown]
    table = Table("Files", ["file", unit, "share"], rows, bars=[n / total for _, n in shown])
    return [table] * (len(files) > 1)
