"""One encoded part or one shard: its records, and the index beside it."""

import hashlib
import heapq
from collections import Counter
from collections.abc import Collection, Container, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np

from mmprep import storage
from mmprep.errors import RunError
from mmprep.format import dense
from mmprep.format.encoded import IndexRow, index_name, is_nameless, read_index
from mmprep.format.manifest import MANIFEST, EncodeManifest, File, PackManifest
from mmprep.format.media_store import MediaFinder
from mmprep.format.meta import IGNORE, Document, Meta, vision_patches
from mmprep.format.records import Record, media_size
from mmprep.format.roles import PAIR
from mmprep.format.shards import VALIDATION, offsets_name, pack_key, read_offsets
from mmprep.verify import records
from mmprep.verify.files import Fault, compare, unreadable
from mmprep.verify.walk import Arrays, DenseWalk, TarWalk, WalkedRecord


@dataclass(frozen=True)
class DrawnDocument:
    """A document of a sound record, to be compared with the processor."""

    file: str
    key: str
    offset: int
    head_size: int
    number: int
    length: int
    document: Document


@dataclass
class Findings:
    faults: list[Fault] = field(default_factory=list)
    totals: Counter[str] = field(default_factory=Counter)
    complete: bool = True
    """Whether every record could be counted."""
    held_out: set[object] = field(default_factory=set)
    """The origins and media references of validation documents."""
    drawn: dict[bytes, DrawnDocument] = field(default_factory=dict)
    """By lot. The lowest lots of a folder are an even draw, in which repeats count once."""

    def keep_lowest(self, count: int) -> None:
        self.drawn = {lot: self.drawn[lot] for lot in heapq.nsmallest(count, self.drawn)}


@dataclass(frozen=True)
class TarCheck:
    folder: str
    manifest: EncodeManifest | PackManifest
    indexes: dict[str, File]
    damaged: Container[str]
    """Index files whose fault has been reported already."""
    draw: int
    held_out: Collection[object]
    finder: MediaFinder | None
    """None if the media that records refer to cannot be looked for."""

    def __call__(self, part: File, first: int) -> Findings:
        """`first` is the number of its first pack."""
        found, path = Findings(), storage.join(self.folder, part.name)
        if storage.file_size(path) is None:
            return Findings(compare(part, None, 0), complete=False)
        index, count = self._index(part, first, found), 0
        documents: list[tuple[str, Document]] = []
        try:
            with storage.open_file(path) as file:
                walk = DenseWalk(file) if path.endswith(dense.SUFFIX) else TarWalk(file)
                for entry in walk:
                    if isinstance(entry, str):
                        found.faults.append(Fault(part.name, entry))
                        continue
                    count, listed = count + 1, None if index is None else index.pop(entry.key, {})
                    held = self._check(part, entry, listed, found)
                    if isinstance(self.manifest, EncodeManifest):
                        documents += [(entry.key, document) for document in held]
        except OSError as error:
            return Findings([*found.faults, unreadable(part.name, error)], complete=False)
        found.faults[:0] = compare(part, walk.size, walk.crc32)
        found.faults += [Fault(part.name, "is only in the index", k) for k in index or ()]
        if count != part.count:
            found.complete = False
            unit = "packs" if isinstance(self.manifest, PackManifest) else "documents"
            message = f"has {count:,} {unit}, but the manifest lists {part.count}"
            found.faults.append(Fault(part.name, message))
        found.faults += _lone_halves(part, documents) if found.complete else ()
        # Such documents were counted singly, but several may stand for one sample.
        endings = [(d.source, d.record, d.id) for _, d in documents if d.answer is not None]
        found.totals["samples"] -= len(endings) - len(list(groupby(endings)))
        found.keep_lowest(self.draw)
        return found

    def _index(self, part: File, first: int, found: Findings) -> dict[str, dict[str, Any]] | None:
        """What it says of each key."""
        packed = isinstance(self.manifest, PackManifest)
        name = (offsets_name if packed else index_name)(part.name)
        if name not in self.indexes:
            found.faults.append(Fault(MANIFEST, f"does not list {name}"))
            return None
        if name in self.damaged:
            return None
        try:
            if not packed:
                table = read_index(self.folder, part, list(IndexRow.__struct_fields__))
                return {row["key"]: row for row in table.to_pylist()}
            offsets = read_offsets(self.folder, self.indexes[name])
        except (RunError, ValueError) as error:
            found.faults.append(Fault(name, f"is no index ({error})"))
            return None
        return {
            pack_key(first + n): {"offset": offset, "size": offsets[n + 1] - offset}
            for n, offset in enumerate(offsets[:-1])
        }

    def _check(
        self, part: File, entry: WalkedRecord, listed: dict[str, Any] | None, found: Findings
    ) -> list[Document]:
        meta, arrays, problems = entry.meta, entry.arrays, entry.problems
        facts: dict[str, Any] = {} if problems else {"offset": entry.offset, "size": entry.size}
        lengths = []
        if meta is None or arrays is None:
            found.complete = False
        else:
            if isinstance(self.manifest, PackManifest):
                problems += records.pack_problems(meta, arrays, self.manifest)
                problems += self._leaks(part, meta, found)
                lengths = np.ravel(arrays.get("seqlens", ())).tolist()
            else:
                problems += records.encoded_problems(meta, arrays, self.manifest)
                lengths = [np.size(arrays.get("input_ids", ()))]
                facts |= {} if problems else _index_facts(entry, meta, arrays)
            found.totals.update(
                samples=records.count_samples(meta.documents),
                tokens=sum(lengths),
                targets=_targets(arrays),
            )
        if listed == {}:
            problems.append("the index has no such key here")
        problems += [
            f"its {name} is {facts[name]}, but the index says {value}"
            for name, value in (listed or {}).items()
            if facts.get(name, value) != value
        ]
        if meta and not problems:
            problems += self._stored_problems(part, entry, meta)
        found.faults += [Fault(part.name, problem, entry.key) for problem in problems]
        if meta and self.draw and not problems:
            for n, document in enumerate(meta.documents):
                where = part.name, entry.key, entry.offset, entry.head_size
                found.drawn[_lot(document)] = DrawnDocument(*where, n, lengths[n], document)
        return meta.documents if meta else []

    def _stored_problems(self, part: File, entry: WalkedRecord, meta: Meta) -> Iterator[str]:
        """A folder's own segments have been checked, so only a damaged one is read again."""
        if not (self.finder and (items := [item for item in meta.media if item.stored])):
            return
        try:
            record = Record.read(
                storage.join(self.folder, part.name), entry.offset, entry.head_size
            )
            paths = {self.finder.locate(record, item)[0] for item in items}
            names = {path.removeprefix(storage.join(self.folder, "")) for path in paths}
            if any(name in self.damaged or name not in self.indexes for name in names):
                self.finder.fill(record, memoryview(bytearray(record.size)))
        except (RunError, OSError) as error:
            yield str(error).partition(";")[0]

    def _leaks(self, part: File, meta: Meta, found: Findings) -> Iterator[str]:
        assert isinstance(self.manifest, PackManifest)
        if self.manifest.settings.get("overlap") == "keep" and any(
            source.held_out for source in self.manifest.sources
        ):
            return
        if not (self.held_out or part.name.startswith(VALIDATION)):
            return
        links: list[tuple[object, str]] = [
            ((d.source, d.record), f"document {n} ({records.describe(d)})")
            for n, d in enumerate(meta.documents)
            if not is_nameless(d.source)
        ]
        links += [(item.ref, f"media {n}") for n, item in enumerate(meta.media) if item.ref]
        if part.name.startswith(VALIDATION):
            found.held_out.update(link for link, _ in links)
        else:
            yield from (f"{what} is in validation too" for k, what in links if k in self.held_out)


def _lone_halves(part: File, documents: list[tuple[str, Document]]) -> Iterator[Fault]:
    for n, (key, document) in enumerate(documents):
        start = max(0, n - (document.role == "rejected"))
        if document.role in PAIR and not records.is_paired(
            [other for _, other in documents[start : start + 2]]
        ):
            message = f"{records.describe(document)} lacks the other half of its pair"
            yield Fault(part.name, message, key)


def _targets(arrays: Arrays) -> int:
    return int(np.count_nonzero(arrays.get("labels", IGNORE) != IGNORE))


def _index_facts(entry: WalkedRecord, meta: Meta, arrays: Arrays) -> dict[str, Any]:
    """`pack` plans from these."""
    (document,) = meta.documents
    return {name: getattr(document, name) for name in ("id", "source", "record", "group")} | {
        "length": len(arrays["input_ids"]),
        "targets": _targets(arrays),
        "media_items": len(meta.media),
        "media_cost": sum(item.cost for item in meta.media),
        "vision_patches": vision_patches(meta.media),
        "media_refs": [item.ref for item in meta.media],
        "head_size": entry.head_size,
        "size": entry.head_size + sum(map(media_size, meta.media)),
    }


def _lot(document: Document) -> bytes:
    which = document.role if document.answer is None else document.answer
    return hashlib.sha256(ascii((document.id, document.record, which)).encode()).digest()
