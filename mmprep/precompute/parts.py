"""What a worker of `precompute` does: each part of an encoded folder becomes one of its own."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import torch
from msgspec import structs
from numpy.typing import NDArray

from mmprep.encode.earlier import earlier_samples
from mmprep.encode.plan import EncodePart, EncodeWork, SharedMedia
from mmprep.errors import RunError
from mmprep.format.compact import ORIGINAL
from mmprep.format.encoded import (
    EncodedDocument,
    IndexRow,
    dump_index,
    index_name,
    part_name,
    part_number,
    read_index,
    require_own,
    with_members,
)
from mmprep.format.layouts.features import FEATURES, Features
from mmprep.format.manifest import EncodeManifest, File, read_listed, reading
from mmprep.format.measures import measures_name
from mmprep.format.media_store import MediaFinder
from mmprep.format.meta import DECODED, MediaItem, Meta
from mmprep.format.model import ModelInfo
from mmprep.format.records import Record
from mmprep.format.roles import JUDGED
from mmprep.jobs import machine
from mmprep.jobs.output import PartOutput
from mmprep.media.cache import SegmentWriter, StoreCache
from mmprep.media.versions import key_of
from mmprep.precompute.checkpoint import chosen_device, load_weights
from mmprep.precompute.encoders import Encoders
from mmprep.precompute.reference import WIDER, Reference
from mmprep.precompute.settings import PrecomputeSettings
from mmprep.stream.compact import decoded
from mmprep.stream.pack import Pack

_BATCH_COST = 16384
"""Patches or mel frames in one call of an encoder, unless one item has more."""

SampleRows = list[IndexRow]
"""Of a sample's documents."""


def samples_in(folder: str, part: File) -> list[SampleRows]:
    index = read_index(folder, part, list(IndexRow.__struct_fields__)).to_pylist()
    rows = [IndexRow(**row) for row in index]
    # Older folders have no fingerprints, and no other samples of several documents than pairs.
    paired = {n + 1 for n, (a, b) in enumerate(pairwise(rows)) if a.group and a.group == b.group}
    firsts = [n for n, row in enumerate(rows) if row.fingerprint]
    firsts = firsts or [n for n in range(len(rows)) if n not in paired]
    return [rows[start:stop] for start, stop in pairwise([*firsts, len(rows)])]


def source_of_key(key: str | bytes) -> int:
    """Features are filed under the key of the tensors that they were made from."""
    return int(key[:16], 16)


@dataclass(frozen=True)
class _Group:
    """Items that reach an encoder together: one, or all of a kind in a document."""

    record: Record
    items: list[MediaItem]
    source: int

    @property
    def cost(self) -> int:
        return sum(item.cost for item in self.items)


@dataclass
class PartPrecomputer:
    folder: str
    manifest: EncodeManifest
    settings: PrecomputeSettings
    version: str
    """Of the weights."""
    info: ModelInfo
    """Of the output."""
    alone: bool
    """Whether it may have all the machine's cores."""

    @cached_property
    def _finder(self) -> MediaFinder:
        return MediaFinder([self.folder])

    @cached_property
    def _device(self) -> torch.device:
        return chosen_device(self.settings.device)

    @cached_property
    def _model(self) -> Any:
        return on_device(self.settings, self.version, self._device)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name[0] != "_"}

    def run(self, work: EncodeWork, out: PartOutput) -> None:
        if self.alone:
            torch.set_num_threads(machine.cores())
        with reading({self.folder: self.manifest.digest()}), SegmentWriter(out) as segment:
            cache = StoreCache(work.supplies.stock, segment)
            if isinstance(work, SharedMedia):
                records = (self._read(p, r) for p in work.samples for s in self._rows(p) for r in s)
                groups = (group for record in records for group in self._groups(record))
                sources = set(work.sources.tolist())
                self._encode((group for group in groups if group.source in sources), cache)
                out.advance(work.count)
            else:
                self._write(work, cache, out)
            out.receipt.tally.decoded = cache.decoded

    def _rows(self, part: EncodePart) -> list[SampleRows]:
        assert part.table
        samples = samples_in(self.folder, part.table)
        return [samples[number] for number in part.rows]

    def _read(self, part: EncodePart, row: IndexRow) -> Record:
        require_own(record := Record.read(part.path, row.offset, row.head_size))
        return record

    def _write(self, part: EncodePart, cache: StoreCache, out: PartOutput) -> None:
        assert part.table and part.supplies.fingerprints is not None
        samples, earlier = self._rows(part), earlier_samples(part.supplies, part.count)
        done: dict[int, tuple[list[EncodedDocument], list[bytes]]] = {}
        for number, (rows, old) in enumerate(zip(samples, earlier, strict=True)):
            if old and (documents := old.documents(rows[0])):
                done[number] = documents, old.rows[0]["stored_keys"]
        out.receipt.tally.reused = len(done)
        out.advance(len(done))

        left = [number for number in range(len(samples)) if number not in done]
        records = {number: [self._read(part, row) for row in samples[number]] for number in left}
        every = [record for own in records.values() for record in own]
        self._encode((group for record in every for group in self._groups(record)), cache)
        made: list[tuple[Record, EncodedDocument, list[int]]] = []
        for number, own in records.items():
            cache.used, documents = [], []
            for record, row in zip(own, samples[number], strict=True):
                document, sources = self._document(record, row, cache)
                documents.append(document)
                made.append((record, document, sources))
            done[number] = documents, [key.encode() for key in dict.fromkeys(cache.used)]
        if self.settings.reference_logprobs:
            self._add_logprobs(made, cache)
        out.advance(len(left))

        index, place = list[IndexRow](), part_number(part.table.name)
        with out.open(name := part_name(place)) as output:
            for number, rows in enumerate(samples):
                documents, keys = done[number]
                pairs = enumerate(zip(documents, rows, strict=True), len(index))
                written = [d.write(output, place, n, row.identity) for n, (d, row) in pairs]
                written[0].fingerprint = part.supplies.fingerprints[number]
                written[0].notes, written[0].stored_keys = rows[0].notes or [], keys
                index += written
                out.keep(set())
        out.list_part(name, output, len(index))
        out.write_index(index_name(name), dump_index(index))
        for file in self.manifest.indexes:
            if file.name == measures_name(name):  # Every document has kept its row.
                out.write_index(file.name, read_listed(self.folder, file))

    def _groups(self, record: Record) -> Iterator[_Group]:
        for item in record.meta.media:
            layout = self.info.features.get(item.kind) if self.settings.features else None
            items = [item]
            if layout and layout.grouped:
                items = [other for other in record.meta.media if other.kind == item.kind]
            if item is items[0]:
                yield _Group(record, items, source_of_key(item.stored or item.ref))

    def _key(self, group: _Group) -> object:
        """An item of an older folder is known by its file and its checksums."""
        place: dict[str, Any] = {"spans": [], "block": (0, 0, 0), "marks": None}
        items = [
            structs.replace(item, **place, ref=item.ref * (not item.stored), members=_unnamed(item))
            for item in group.items
        ]
        return key_of([self.version, self.settings.dtype, self.info.features, items])

    def _encode(self, groups: Iterable[_Group], cache: StoreCache) -> None:
        """Puts into the store what it lacks of them. Without --features, that is their media."""
        distinct = {(group.source, self._key(group)): group for group in groups}
        lacking = [(place, g) for place, g in distinct.items() if cache.find(*place, _KEPT) is None]
        lacking.sort(key=lambda entry: (entry[1].items[0].kind, -entry[1].cost))
        for _, alike in groupby(lacking, lambda entry: entry[1].items[0].kind):
            waiting = list(alike)
            while waiting:
                layout = self.info.features.get(waiting[0][1].items[0].kind)
                size = 1
                if self.settings.features and layout and not layout.grouped:
                    size = _BATCH_COST // max(waiting[0][1].cost, 1) or 1
                batch, waiting = waiting[:size], waiting[size:]
                made = self._made([group for _, group in batch], layout)
                for (source, key), group in batch:
                    before = len(cache.used)
                    kept = [cache.put(*next(made), source) for _ in group.items]
                    cache.keep(source, key, kept, _KEPT, cache.used[before:])
                    cache.decoded += len(kept) * bool(layout and self.settings.features)

    def _made(
        self, groups: Sequence[_Group], layout: Features | None
    ) -> Iterator[tuple[MediaItem, Mapping[str, NDArray[Any]]]]:
        listed = [(group.record, item) for group in groups for item in group.items]
        if not (layout and self.settings.features):
            yield from ((item, self._finder.tensors(record, item)) for record, item in listed)
            return
        packs = [
            self._pack(record, [item], [self._finder.tensors(record, item)])
            for record, item in listed
        ]
        media = [pack.media(pack.record.meta.media[0], self._device) for pack in packs]
        encoders = Encoders(self._model, self.manifest.model, self._device)
        for (record, item), rows in zip(listed, encoders.features(media), strict=True):
            if not rows.isfinite().all():
                name = record.meta.documents[0].id
                raise RunError(
                    f"the {item.kind} of sample {name!r} gets no finite features; {WIDER}"
                )
            values = rows.cpu().contiguous().view(getattr(torch, layout.stored_dtype)).numpy()
            yield structs.replace(item, encoding=DECODED, recipe=None), {FEATURES: values}

    def _document(
        self, record: Record, row: IndexRow, cache: StoreCache
    ) -> tuple[EncodedDocument, list[int]]:
        """Also gives the source of each of its items."""
        found: dict[int, tuple[MediaItem, int]] = {}
        for group in self._groups(record):
            kept = cache.find(group.source, self._key(group), _KEPT)
            for item, ours in zip(group.items, kept, strict=True):
                fields = {name: getattr(ours, name) for name in _OF_THE_TENSORS}
                found[id(item)] = structs.replace(item, **fields), group.source
        listed = [found[id(item)] for item in record.meta.media]
        media, _ = with_members([(item, {}) for item, _ in listed])
        meta = Meta(record.meta.documents, media, {})
        document = EncodedDocument(meta, record.tokens, [], row.length, row.targets)
        return document, [source for _, source in listed]

    def _add_logprobs(
        self, made: Sequence[tuple[Record, EncodedDocument, list[int]]], cache: StoreCache
    ) -> None:
        judged = [entry for entry in made if entry[1].meta.documents[0].role in JUDGED]
        if not judged:
            return
        reference = Reference(self._model, self.info, self._device)
        for numbers in reference.batches([document.length for _, document, _ in judged]):
            packs = []
            for record, document, sources in (judged[number] for number in numbers):
                items = document.meta.media
                packs.append(self._pack(record, items, list(map(cache.tensors, items, sources))))
            for number, value in zip(numbers, reference.logprobs(packs), strict=True):
                judged[number][1].meta.documents[0].reference_logprob = value

    def _pack(
        self, record: Record, items: Sequence[MediaItem], tensors: Sequence[Mapping[str, Any]]
    ) -> Pack:
        """Of one document, with just these items."""
        length = np.array([len(record.tokens["input_ids"])], np.int32)
        tokens = {**record.tokens, "seqlens": length, "padded_seqlens": length}
        tokens["position_ids"] = np.arange(length[0], dtype=np.int32)
        meta = Meta(record.meta.documents, list(items), {})
        pack = Pack.of(replace(record, meta=meta), tokens, tensors)
        return decoded(pack) if any(item.encoding == ORIGINAL for item in items) else pack


_KEPT = list[MediaItem]
_OF_THE_TENSORS = ("members", "stored", "encoding", "recipe")


def _unnamed(item: MediaItem) -> dict[str, Any]:
    return {name: structs.replace(member, file="") for name, member in item.members.items()}


def on_device(settings: PrecomputeSettings, version: str, device: torch.device) -> Any:
    """Without log-probabilities, the decoder's layers are never run, and so stay where they are."""
    model = load_weights(settings.model, version, settings.dtype)
    decoder = model.get_decoder()
    layers = None if settings.reference_logprobs else decoder._modules.pop("layers", None)
    try:
        return model.to(device)
    finally:
        if layers is not None:
            decoder.layers = layers
