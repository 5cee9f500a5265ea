"""What ties samples together: a record, a media file, or the value of a field."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa

from mmprep import storage
from mmprep.errors import SettingsError
from mmprep.format.encoded import is_nameless
from mmprep.format.manifest import digest
from mmprep.format.meta import Document
from mmprep.pack.binpack.best_fit import Ints
from mmprep.pack.catalogue import SAMPLE, Catalogue
from mmprep.pack.document import StoredDocument
from mmprep.pack.mixture import Input
from mmprep.settings import suggest

Links = tuple[Ints, Ints]
"""Documents, and a key of 64 bits beside each. Equal keys link their documents."""

_ODD = np.uint64(0x9E3779B97F4A7C15)


def links(catalogue: Catalogue, inputs: Sequence[Input], values: Sequence[Links]) -> Links:
    """By record and media, and by the `values` of fields."""
    pieces = chain(_origins_and_media(catalogue, inputs), values)
    documents, keys = map(np.concatenate, zip(*pieces, strict=True))
    return documents, keys


def _origins_and_media(catalogue: Catalogue, inputs: Sequence[Input]) -> Iterator[Links]:
    indexes = catalogue.indexes(["source", "record", "media_refs"])
    ingests = (own.manifest.inputs.get("samples") for own in inputs for _ in own.manifest.parts)
    for first, index, ingest in zip(catalogue.part_starts, indexes, ingests, strict=False):
        documents = np.arange(first, first + len(index), dtype=np.int32)
        sources = index["source"].combine_chunks().dictionary_encode()
        names = ([own, ingest] if is_nameless(own) else own for own in sources.dictionary.tolist())
        files = _hashed(pa.array(list(map(digest, names))))
        yield documents, files[sources.indices] + index["record"].to_numpy().astype(np.uint64)
        refs = index["media_refs"].combine_chunks()
        owners, keys = documents.repeat(np.diff(refs.offsets)), _hashed(refs.flatten())
        # An entry without a file, such as a generator's captions, has the key 0 and links nothing.
        yield owners[keys != 0], keys[keys != 0]


def field_values(
    catalogue: Catalogue, inputs: Sequence[Input], common: str | None, notes: Counter[str]
) -> list[Links]:
    """Of each input's `--validation-by`. A held-out set is asked for every such field."""
    used = {n: own for n, own in enumerate(inputs) if own.weight}
    fields = {n: own.validation_by or common for n, own in used.items()}
    pieces = list[Links]()
    for field in dict.fromkeys(filter(None, fields.values())):
        numbers = [n for n, own in used.items() if own.held_out or fields[n] == field]
        pieces += _values_of(catalogue, field, numbers, notes)
    return pieces


def _values_of(
    catalogue: Catalogue, field: str, inputs: Sequence[int], notes: Counter[str]
) -> Iterator[Links]:
    """The index has no fields, so this reads the head of each sample of these inputs."""
    opens, seen = catalogue.columns["opens"] == SAMPLE, set[str]()
    having = lacking = 0
    for number in inputs:
        for tar in range(*catalogue.first_parts[number : number + 2]):
            first, stop = catalogue.part_starts[tar : tar + 2]
            rows, path = first + np.flatnonzero(opens[first:stop]), catalogue.tars[tar]
            read = storage.each(partial(_document, path), catalogue.places[rows].tolist(), path)
            owners, digests = [], []
            for row, document in zip(rows.tolist(), read, strict=True):
                values = _values(document, field)
                owners += [row] * len(values)
                digests += [digest([field, value]) for value in values]
                having, lacking = having + bool(values), lacking + (not values)
                seen.update(() if having else document.extra)
            yield np.array(owners, np.int32), _hashed(pa.array(digests, pa.string()))
    if not having:
        hint = suggest(field, {"id", "source", *seen})
        raise SettingsError(f"no sample has a value for --validation-by {field}; {hint}")
    if lacking:
        notes[f"sample(s) without {field!r}, grouped by their media alone"] += lacking


def _document(path: str, place: tuple[int, int, int, int]) -> Document:
    return StoredDocument.read(path, place[1], place[2]).meta.documents[0]


def _values(document: Document, field: str) -> list[str]:
    """As text, since one table has 7 where another has "7". Each entry of a list counts."""
    value: object = {"id": document.id, "source": document.source, **document.extra}
    for key in [field] if field in document.extra else field.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return [
        str(int(own) if isinstance(own, float) and own.is_integer() else own)
        for own in (value if isinstance(value, list) else [value])
        if own not in (None, "")
    ]


def _hashed(digests: pa.Array) -> Ints:
    words = digests.to_numpy(zero_copy_only=False).astype("S32").view("<u8").reshape(-1, 4)
    keys = np.zeros(len(words), np.uint64)
    for word in words.T:
        keys = (keys ^ word) * _ODD
        keys ^= keys >> np.uint64(32)
    return keys
