"""The content of any stage's folder as JSON values: one per sample, or one per pack."""

from collections.abc import Iterator
from typing import Any

from msgspec import to_builtins

from mmprep import storage
from mmprep.format.encoded import read_index
from mmprep.format.manifest import (
    EncodeManifest,
    IngestManifest,
    Manifest,
    PackManifest,
    require_whole,
)
from mmprep.format.records import Record
from mmprep.format.samples import read_samples
from mmprep.format.shards import pack_key, pack_range


def records(folder: str, manifest: Manifest) -> Iterator[dict[str, Any]]:
    require_whole(folder, manifest)
    packs = 0
    held_out = manifest.validation_shards() if isinstance(manifest, PackManifest) else []
    for part in manifest.parts + held_out:
        path, count = storage.join(folder, part.name), part.count or 0
        if isinstance(manifest, IngestManifest):
            for sample in read_samples(path, range(count)):
                others = {k: getattr(sample, k) for k in ("chosen", "rejected", "tools", "extra")}
                given = {key: value for key, value in others.items() if value}
                given |= {"loss_weight": sample.loss_weight} if sample.loss_weight != 1 else {}
                yield {"id": sample.id, "messages": sample.messages, **given}
        elif isinstance(manifest, EncodeManifest):
            for row in read_index(folder, part, ["offset", "head_size"]).to_pylist():
                record, tokens = _read(path, row["offset"], row["head_size"])
                document = to_builtins(record.meta.documents[0])
                yield {**document, **tokens, "media": record.meta.media}
        else:
            for number in range(count):
                record, tokens = _read(path, *pack_range(path, number))
                meta = {"documents": record.meta.documents, "media": record.meta.media}
                yield {"key": pack_key(packs + number), "shard": part.name, **meta, **tokens}
            packs += count


def _read(path: str, offset: int, size: int) -> tuple[Record, dict[str, Any]]:
    record = Record.read(path, offset, size)
    return record, {name: array.tolist() for name, array in record.tokens.items()}
