"""The sample store: Parquet parts with one row per sample, and beside them any moved media."""

import os.path
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from mmprep import storage
from mmprep.errors import RunError
from mmprep.format.manifest import CHANNELS, LOSS_WEIGHTS, PAGES, REMAKE
from mmprep.format.tables import ROW_GROUP, dump_table, open_table, require_shape
from mmprep.sample import MEDIA_TYPES, Audio, Image, Sample, Turn, Video

_PLAIN = {"id": pa.string(), "source": pa.string(), "record": pa.int64()}
# JSON text, so that a new kind of part or field needs no new Parquet schema.
_JSON: dict[str, msgspec.json.Decoder[Any]] = {
    "messages": msgspec.json.Decoder(list[Turn]),
    "tools": msgspec.json.Decoder(),
    "extra": msgspec.json.Decoder(),
    "chosen": msgspec.json.Decoder(list[Turn] | None),
    "rejected": msgspec.json.Decoder(list[Turn] | None),
}
_encode_lines = msgspec.json.Encoder().encode_lines
_VIDEO_BYTES = "video_bytes"
_LOSS_WEIGHT = "loss_weight"
"""A column only of the tables in which a sample has one."""
_CLIP_BYTES_A_SECOND = 500_000
"""A guess, since ingest does not open a video to learn its length."""
_MOST_BYTES = 1 << 40
"""A record may claim any size, and sums must fit the column."""


class SampleTable:
    """One part, built a batch at a time, so that samples need not outlive the processor's cache."""

    def __init__(self) -> None:
        self.count = 0
        self._plain: dict[str, list[Any]] = {name: [] for name in _PLAIN}
        self._lines: dict[str, list[bytes]] = {name: [] for name in _JSON}
        self._items: dict[str, list[int]] = {kind: [] for kind in MEDIA_TYPES}
        """By kind, the row of each media item."""
        self._video_bytes: list[int] = []
        """Of each video."""
        self.requires = Counter[str]()
        """How many media items or samples need each feature of the format."""
        self._weights: dict[int, float] = {}
        """By row, the `loss_weight` of each sample that has any weights."""

    def add(self, samples: Sequence[Sample], sizes: Mapping[str, int]) -> None:
        """`sizes` are those of the media files, by path, as far as they are known."""
        for name, column in self._plain.items():
            column += map(attrgetter(name), samples)
        for name, lines in self._lines.items():
            lines.append(_encode_lines(map(attrgetter(name), samples)))
        for row, sample in enumerate(samples, self.count):
            if sample.is_weighted():
                self.requires[LOSS_WEIGHTS] += 1
                self._weights[row] = sample.loss_weight
            for media in sample.media():
                self._items[media.kind].append(row)
                if type(media) is Image:
                    if media.page:
                        self.requires[PAGES] += 1
                elif type(media) is Video:
                    self._video_bytes.append(min(_bytes_shown(media, sizes), _MOST_BYTES))
                    if any(frame.page for frame in media.frames or ()):
                        self.requires[PAGES] += 1
                elif type(media) is Audio and (media.channels or media.channel is not None):
                    self.requires[CHANNELS] += 1
        self.count += len(samples)

    def dump(self) -> memoryview:
        columns = {name: pa.array(self._plain[name], kind) for name, kind in _PLAIN.items()}
        for name, lines in self._lines.items():
            data = b"".join(lines)
            ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")) + 1
            offsets = pa.py_buffer(np.concatenate([[0], ends], dtype=np.int64))
            columns[name] = pa.LargeStringArray.from_buffers(
                self.count, offsets, pa.py_buffer(data)
            )
        # With these counts, encode plans its parts without reading a conversation.
        for kind, rows in self._items.items():
            counts = np.bincount(np.array(rows, np.int64), minlength=self.count)
            columns[f"{kind}s"] = pa.array(counts.astype(np.int32))
        shown = np.zeros(self.count, np.int64)
        np.add.at(shown, self._items["video"], self._video_bytes)
        columns[_VIDEO_BYTES] = pa.array(shown)
        if self._weights:
            weights = [self._weights.get(row, 1.0) for row in range(self.count)]
            columns[_LOSS_WEIGHT] = pa.array(weights, pa.float64())
        return dump_table(pa.table(columns), varied=["id", "record", "messages", _VIDEO_BYTES])


def _bytes_shown(video: Video, sizes: Mapping[str, int]) -> int:
    if video.frames:
        whole = sum(frame.size or sizes.get(frame.path, 0) for frame in video.frames)
    else:
        whole = video.size or sizes.get(video.path, 0)
    if video.clip and (end := video.clip[1]) is not None:
        return min(whole, int((end - video.clip[0]) * _CLIP_BYTES_A_SECOND))
    return whole


def read_media_counts(path: str) -> dict[str, Any]:
    """For each kind of media, an array of how many items each sample has."""
    return read_media_work(path)[0]


def read_media_work(path: str, rows: int | None = None) -> tuple[dict[str, Any], Any]:
    """The counts, and each sample's bytes of video: 0 where unknown, as in older tables."""
    with open_table(path) as file:
        names = [*(f"{kind}s" for kind in MEDIA_TYPES), _VIDEO_BYTES]
        table = file.read([n for n in names if n in file.schema_arrow.names], use_threads=False)
        require_shape(path, table, names[:-1], rows)
    counts = {kind: table[f"{kind}s"].to_numpy() for kind in MEDIA_TYPES}
    known = _VIDEO_BYTES in table.column_names
    return counts, table[_VIDEO_BYTES].to_numpy() if known else np.zeros(len(table), np.int64)


def read_samples(path: str, rows: Sequence[int], data: bytes | None = None) -> Iterator[Sample]:
    """The samples at `rows`, which ascend. `data` are the file's bytes, if they have been read."""
    folder = os.path.dirname(storage.absolute(path))
    for group, wanted in groupby(rows, lambda row: row // ROW_GROUP):
        with open_table(path, data) as table:
            if rows[-1] >= table.metadata.num_rows:
                raise RunError(f"{path} has fewer samples than the manifest lists; {REMAKE}")
            weights = [_LOSS_WEIGHT] * (_LOSS_WEIGHT in table.schema_arrow.names)
            batch = table.read_row_group(group, [*_PLAIN, *_JSON, *weights], use_threads=False)
            require_shape(path, batch, [*_PLAIN, *_JSON])
        offsets = [row % ROW_GROUP for row in wanted]
        records = batch.slice(offsets[0], offsets[-1] - offsets[0] + 1).to_pylist()
        for offset in offsets:
            fields = records[offset - offsets[0]]
            fields.update({name: decoder.decode(fields[name]) for name, decoder in _JSON.items()})
            sample = Sample(**fields)
            for file in sample.files():
                if file.digest:  # Stored by name alone, so that the folder can be moved.
                    file.path = storage.join(folder, file.path)
            yield sample
