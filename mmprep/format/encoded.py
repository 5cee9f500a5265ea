"""An encoded folder: parts, each with a Parquet index of lengths, costs and byte ranges."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pyarrow as pa
from msgspec.structs import replace
from numpy.typing import NDArray

from mmprep import storage
from mmprep.errors import RunError
from mmprep.format.dense import SUFFIX, TokenArrays, dump_dense, load_dense, record_key
from mmprep.format.item_measures import ItemMeasures
from mmprep.format.manifest import REMAKE, File, digest, read_listed
from mmprep.format.media_store import KEY_SIZE
from mmprep.format.meta import IGNORE, Document, MediaItem, Meta, TurnSpans, vision_patches
from mmprep.format.records import ArrayMember, Record, media_file, media_size
from mmprep.format.roles import PAIR
from mmprep.format.tables import dump_table, read_table
from mmprep.sample import Origin, Sample


class IndexRow(Origin):
    key: str
    group: str | None
    """The documents of one group, such as a preference pair, follow each other in one part."""
    length: int
    targets: int
    media_items: int
    media_cost: int
    vision_patches: int
    """The share of `media_cost` that images and videos have."""
    media_refs: list[str]
    offset: int
    head_size: int
    """The bytes before the media: its description and its token arrays."""
    size: int
    """With the media, wherever that lies."""
    identity: int | None = None
    """Its sample's `identity_of`. Older indexes lack this column and the next ones."""
    checksum: int | None = None
    """The record's."""
    fingerprint: bytes | None = None
    """Of its sample's content and media files. Only a sample's first document has these three."""
    notes: list[str] | None = None
    stored_keys: list[bytes] | None = None
    """All that the sample needs of the folder's media."""


_SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "source": pa.string(),
        "record": pa.int64(),
        "key": pa.string(),
        "group": pa.string(),
        "length": pa.int32(),
        "targets": pa.int32(),
        "media_items": pa.int32(),
        "media_cost": pa.int64(),
        "vision_patches": pa.int64(),
        "media_refs": pa.list_(pa.string()),
        "offset": pa.int64(),
        "head_size": pa.int64(),
        "size": pa.int64(),
        "identity": pa.uint32(),
        "checksum": pa.uint32(),
        "fingerprint": pa.binary(KEY_SIZE),
        "notes": pa.list_(pa.string()),
        "stored_keys": pa.list_(pa.binary(KEY_SIZE)),
    }
)
PART_FILES = (f"part-*{SUFFIX}", "part-*.parquet", "measures/part-*.parquet")
_VARIED = ("id", "record", "key", "offset", "identity", "checksum", "fingerprint")
_LATER_COLUMNS = _SCHEMA.names[_SCHEMA.names.index("identity") :]


@dataclass
class EncodedDocument:
    """One record of an encoded part, while it is still in memory."""

    meta: Meta
    tokens: TokenArrays
    tensors: list[ArrayMember]
    """Its media, if it was encoded without a media store. It then cannot be written."""
    length: int
    targets: int
    measures: list[ItemMeasures] = field(default_factory=list)
    """In a sample's first document, those of all its media, if that went to the media store."""

    @classmethod
    def of(
        cls,
        sample: Sample,
        role: str | None,
        turns: list[TurnSpans],
        arrays: Mapping[str, NDArray[Any]],
        media: list[MediaItem],
        tensors: list[ArrayMember],
        answer: int | None = None,
    ) -> Self:
        origin = sample.id, sample.source, sample.record
        group = _group(sample) if role in PAIR else None
        document = Document(*origin, group, role, sample.extra, turns, answer=answer)
        document.scale_loss(sample.loss_weight)
        targets = int(np.count_nonzero(arrays["labels"] != IGNORE))
        return cls(Meta([document], media, {}), arrays, tensors, len(arrays["input_ids"]), targets)

    @classmethod
    def again(cls, data: memoryview, row: Mapping[str, Any], origin: Origin) -> Self:
        """From an earlier record and its row of the index. The sample may have a new place."""
        if (record := load_dense(data)) is None or record[3] != row["checksum"]:
            raise RunError("it is damaged, or another record lies in its place")
        meta, tokens, *_ = record
        document = meta.documents[0]
        document.id, document.source, document.record = origin.id, origin.source, origin.record
        document.group = document.group and _group(origin)
        return cls(meta, tokens, [], row["length"], row["targets"])

    def write(self, out: storage.Writer, part: int, row: int, identity: int | None) -> IndexRow:
        assert not self.tensors
        offset, document, media = out.size, self.meta.documents[0], self.meta.media
        data, checksum = dump_dense(self.meta, self.tokens, part, row)
        out.write(data)
        return IndexRow(
            document.id,
            document.source,
            document.record,
            key=record_key(part, row),
            group=document.group,
            length=self.length,
            targets=self.targets,
            media_items=len(media),
            media_cost=sum(item.cost for item in media),
            vision_patches=vision_patches(media),
            media_refs=[item.ref for item in media],
            offset=offset,
            head_size=len(data),
            size=len(data) + sum(map(media_size, media)),
            identity=identity,
            checksum=checksum,
        )


def _group(origin: Origin) -> str:
    return digest([origin.source, origin.record])


def with_members(
    media: Sequence[tuple[MediaItem, Mapping[str, NDArray[Any]]]],
) -> tuple[list[MediaItem], list[ArrayMember]]:
    """A document's items with their tensors listed as `members`, and those to write.

    An item that is `stored` has its members already, and no tensors.
    """
    items, written = [], list[ArrayMember]()
    for number, (item, tensors) in enumerate(media):
        arrays = {name: ArrayMember.of(media_file(number, name), v) for name, v in tensors.items()}
        members = {name: array.member for name, array in arrays.items()} | {
            name: replace(member, file=media_file(number, name))
            for name, member in item.members.items()
        }
        items.append(replace(item, members=members))
        written += arrays.values()
    return items, written


def is_nameless(source: str) -> bool:
    """Records from Python or a pipe. Other data has had the same `source`, and the same numbers.

    >>> [is_nameless(source) for source in ("<records>", "-", "/dev/fd/63", "/dev/shm/a.jsonl")]
    [True, True, True, False]
    """
    return bool(re.fullmatch(r"<records>|-|/dev/stdin|/(dev|proc/\w+)/fd/\d+", source))


def part_name(number: int) -> str:
    return f"part-{number:06d}{SUFFIX}"


def part_number(name: str) -> int:
    return int(name.removeprefix("part-").partition(".")[0])


def require_own(record: Record) -> None:
    """Refuses a record whose key shows that another part was copied over its own."""
    part, dash, _ = record.key.partition("-")
    if dash and not record.path.endswith(f"-{part}", 0, -len(SUFFIX)):
        raise RunError(f"{record.path} was replaced: it holds the key {record.key}; {REMAKE}")


def index_name(part: str) -> str:
    return part.rpartition(".")[0] + ".parquet"


def dump_index(rows: Sequence[IndexRow]) -> memoryview:
    columns = {name: [getattr(row, name) for row in rows] for name in _SCHEMA.names}
    return dump_table(pa.table(columns, _SCHEMA), varied=_VARIED)


def read_index(folder: str, part: File, columns: list[str], listed: File | None = None) -> pa.Table:
    """Given the manifest's entry for the index, all its bytes are checked."""
    path = storage.join(folder, index_name(part.name))
    data = read_listed(folder, listed) if listed else None
    return read_table(path, columns, part.count, data, optional=_LATER_COLUMNS)
