"""What `encode` measures of each sample, in a table beside each part, for `pack` to choose by.

All of it describes the source, so it compares across models and budgets.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa
from msgspec import Struct

from mmprep import storage
from mmprep.format.encoded import index_name
from mmprep.format.item_measures import ItemMeasures
from mmprep.format.manifest import EncodeManifest, File, read_listed
from mmprep.format.tables import dump_table, read_table
from mmprep.sample import Media, Part, Sample, Text, Turn

FOLDER = "measures/"
ROW_GROUP = 128
"""Small, since an update reads a whole group for each sample that has moved."""

_OF_ITEMS = {
    "kind": pa.string(),
    "digest": pa.uint64(),
    "signature": pa.binary(),
    "height": pa.int32(),
    "width": pa.int32(),
    "duration": pa.float64(),
    "fps": pa.float64(),
    "blank": pa.bool_(),
    "mask": pa.bool_(),
}
ITEM_COLUMNS = list(_OF_ITEMS)
_SCHEMA = pa.schema(
    {
        "opens": pa.bool_(),
        "text": pa.string(),
        **{n: pa.list_(kind) for n, kind in _OF_ITEMS.items()},
    }
)


class SampleText(Struct, array_like=True, gc=False):
    """All that a sample says, with its media in place but unnamed."""

    messages: list[Turn]
    chosen: list[Turn] | None
    rejected: list[Turn] | None
    tools: list[dict[str, Any]] | None

    def turns(self) -> list[Turn]:
        return [*self.messages, *(self.chosen or ()), *(self.rejected or ())]


def words_of(turn: Turn) -> str:
    return "\n".join(part.text for part in turn.content if isinstance(part, Text))


_encode = msgspec.json.Encoder().encode
parse_text = msgspec.json.Decoder(SampleText).decode


class SampleMeasures(NamedTuple):
    text: bytes
    items: Sequence[ItemMeasures]

    @classmethod
    def of(cls, sample: Sample, items: Sequence[ItemMeasures]) -> "SampleMeasures":
        if any(sample.media()):
            sample = sample.with_parts(_unnamed)
        return cls(_encode((sample.messages, sample.chosen, sample.rejected, sample.tools)), items)


def _unnamed(part: Part) -> Part:
    return type(part)(purpose=part.purpose) if isinstance(part, Media) else part


def measures_name(part: str) -> str:
    return FOLDER + index_name(part)


def dump_measures(rows: Sequence[SampleMeasures | None]) -> memoryview:
    """A row for each document of the part. Only one that `opens` a sample has values."""
    columns: dict[str, list[Any]] = {"opens": [row is not None for row in rows]}
    columns["text"] = [row and row.text for row in rows]
    for name in ITEM_COLUMNS:
        columns[name] = [
            [getattr(item, name) for item in row.items] if row and row.items else None
            for row in rows
        ]
    return dump_table(pa.table(columns, _SCHEMA), _SCHEMA.names, ROW_GROUP)


def items_in(table: pa.Table, row: int) -> list[ItemMeasures]:
    columns = (table[name][row].as_py() or () for name in ITEM_COLUMNS)
    return [ItemMeasures(*values) for values in zip(*columns, strict=True)]


def is_measured(manifest: EncodeManifest) -> bool:
    """The folders of earlier releases are not."""
    listed = {file.name for file in manifest.indexes}
    return all(measures_name(part.name) in listed for part in manifest.parts)


def read_measures(
    folder: str, manifest: EncodeManifest, columns: list[str], parts: Sequence[File] | None = None
) -> Iterator[pa.Table]:
    """Of each of the parts, or else of all. Each file is checked against the manifest."""
    listed = {file.name: file for file in manifest.indexes}

    def read(part: File) -> pa.Table:
        file = listed[measures_name(part.name)]
        data = read_listed(folder, file)
        return read_table(storage.join(folder, file.name), columns, part.count, data)

    return storage.each(read, manifest.parts if parts is None else parts, folder)


def _each(values: list[Any]) -> Any:
    """One item's value stands by itself, and several make a list."""
    values = [value for value in values if value is not None]
    return values if values[1:] else next(iter(values), None)


def _aspect(item: dict[str, Any]) -> float | None:
    return round(float(item["width"] / item["height"]), 3) if item["height"] else None


_ItemRows = list[dict[str, Any]]
OF_MEDIA = ["kind", "height", "width", "duration", "fps", "blank", "mask"]
MEASURES: dict[str, Callable[[_ItemRows], Any] | None] = {
    "images": lambda items: sum(item["kind"] == "image" for item in items),
    "videos": lambda items: sum(item["kind"] == "video" for item in items),
    "audios": lambda items: sum(item["kind"] == "audio" for item in items),
    "width": lambda items: _each([item["width"] for item in items]),
    "height": lambda items: _each([item["height"] for item in items]),
    "side": lambda items: _each([i["width"] and min(i["width"], i["height"]) for i in items]),
    "aspect": lambda items: _each(list(map(_aspect, items))),
    "duration": lambda items: _each([item["duration"] for item in items]),
    "fps": lambda items: _each([item["fps"] for item in items]),
    "blank": lambda items: any(item["blank"] and item["kind"] != "audio" for item in items),
    "silent": lambda items: any(item["blank"] and item["kind"] == "audio" for item in items),
    "characters": None,
}
"""What `pack --where` can test, from a sample's items. The last is of its text."""


def measures_of(table: pa.Table, names: Collection[str]) -> Iterator[dict[str, Any]]:
    """For each row of a table with the columns `OF_MEDIA`, and for `characters` with the text."""
    for row in table.to_pylist():
        every = zip(*(row[name] or () for name in OF_MEDIA), strict=True)
        items = [dict(zip(OF_MEDIA, values, strict=True)) for values in every]
        items = [item for item in items if not item["mask"]]
        yield {
            name: measure(items) if (measure := MEASURES[name]) else _characters(row["text"])
            for name in names
        }


def _characters(text: str) -> int:
    parts = (part for turn in parse_text(text).turns() for part in turn.content)
    return sum(len(part.text) for part in parts if isinstance(part, Text))
