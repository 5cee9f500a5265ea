"""Samples that `pack` left out, beside what they matched. The doubtful ones come first."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import pyarrow.compute as pc

from mmprep import storage
from mmprep.errors import RunError, SettingsError
from mmprep.format.encoded import read_index
from mmprep.format.generation import CAPTIONS
from mmprep.format.manifest import EncodeManifest, PackManifest, read_manifest
from mmprep.format.measures import parse_text, read_measures
from mmprep.format.unselected import SAMPLE_COLUMNS, UNSELECTED_SCHEMA, read_unselected
from mmprep.inspect.html import tensors
from mmprep.inspect.html.cards import Card, shortened
from mmprep.inspect.lookup import InspectedPack
from mmprep.inspect.transcript import Transcript, of_sample
from mmprep.sample import Sample

_ITEMS = 3
_PICTURE_BYTES = 4_000_000


@dataclass(frozen=True)
class MatchedPair:
    title: str
    cards: tuple[Card, Card]


def matched_pairs(folder: str, manifest: PackManifest, most: int) -> Iterator[MatchedPair]:
    if (table := read_unselected(folder, manifest, UNSELECTED_SCHEMA.names)) is None:
        return
    order = pc.sort_indices(table, [("distance", "descending")])
    opened, room = cache(lambda path: read_manifest(path, EncodeManifest)), _PICTURE_BYTES
    for row in table.take(order[:most]).to_pylist():
        if row["distance"] is None or room <= 0:
            return
        sides = ({name: row[side + name] for name in SAMPLE_COLUMNS} for side in ("", "match_"))
        left, right = (_card(named, opened) for named in sides)
        room -= sum(len(f.uri) for c in (left, right) for g in c.galleries for f in g.figures)
        title = f"{row['reason']}, for its {row['matched']}, at distance {row['distance']:.2f}"
        yield MatchedPair(title, (left, right))


def _card(named: dict[str, Any], opened: Any) -> Card:
    """From the encoded folder, since the shards do not hold it."""
    facts = [f"{named['source']}:{named['record']}", named["dataset"]]
    try:
        return _read(named, opened(named["folder"]), facts)
    except (RunError, SettingsError, OSError) as error:
        return Card(Transcript(named["id"], [*facts, f"not shown: {error}"], {}, [], []), [], [])


def _read(named: dict[str, Any], manifest: EncodeManifest, facts: list[str]) -> Card:
    folder, row, origin = named["folder"], named["document"], ["id", "source", "record"]
    for part in manifest.parts:
        if row < (part.count or 0):
            break
        row -= part.count or 0
    index = read_index(folder, part, [*origin, "offset", "head_size"]).slice(row, 1).to_pylist()
    text = None
    if index and all(index[0][name] == named[name] for name in origin):
        text = next(read_measures(folder, manifest, ["text"], [part]))["text"][row].as_py()
    if text is None:
        raise RunError(f"{folder} has changed since it was packed")
    said, place = parse_text(text), (index[0]["offset"], index[0]["head_size"])
    sample = Sample("", "", 0, said.messages, chosen=said.chosen, rejected=said.rejected)
    record = InspectedPack.read(storage.join(folder, part.name), *place)
    items = [item for item in record.meta.media if item.kind != CAPTIONS]
    galleries = [tensors.gallery(record, item, manifest.model) for item in items[:_ITEMS]]
    transcript = Transcript(named["id"], facts, {}, shortened(of_sample(sample).turns), [])
    return Card(
        transcript,
        galleries,
        [f"{len(items) - _ITEMS:,} more media item(s)"] * (len(items) > _ITEMS),
    )
