"""The validation split. Samples that share a media file, a record or a field stay on one side."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mmprep import storage
from mmprep.errors import SettingsError
from mmprep.format.encoded import is_nameless
from mmprep.format.manifest import digest
from mmprep.format.meta import Document
from mmprep.pack.binpack.best_fit import Ints
from mmprep.pack.catalogue import SAMPLE, Catalogue
from mmprep.pack.curate.neighbours import components
from mmprep.pack.mixture import Input
from mmprep.pack.settings import PackSettings
from mmprep.settings import suggest

Links = tuple[Ints, Ints]
"""Documents, and a key of 64 bits beside each. Equal keys link their documents."""
Copies = Callable[[], Sequence[Links]]
"""Links the copies of media. Finding those takes time, so it is called only for a split."""

_FEW = 10
"""Samples. A split that is no further from its share is not worth a note."""
_ODD = np.uint64(0x9E3779B97F4A7C15)


def links(
    catalogue: Catalogue, inputs: Sequence[Input], values: Sequence[Links], copies: Copies
) -> Links:
    """By record and media, and by the `values` of fields."""
    pieces = chain(copies(), _origins_and_media(catalogue, inputs), values)
    documents, keys = map(np.concatenate, zip(*pieces, strict=True))
    return documents, keys


def _origins_and_media(catalogue: Catalogue, inputs: Sequence[Input]) -> Iterator[Links]:
    indexes = catalogue.indexes(["source", "record", "media_refs"])
    ingests = (
        source.manifest.inputs.get("samples") for source in inputs for _ in source.manifest.parts
    )
    for first, index, ingest in zip(catalogue.part_starts, indexes, ingests, strict=False):
        documents = np.arange(first, first + len(index), dtype=np.int32)
        sources = index["source"].combine_chunks().dictionary_encode()
        names = (
            [name, ingest] if is_nameless(name) else name for name in sources.dictionary.tolist()
        )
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
    used = {n: source for n, source in enumerate(inputs) if source.weight}
    fields = {n: source.validation_by or common for n, source in used.items()}
    pieces = list[Links]()
    for field in dict.fromkeys(filter(None, fields.values())):
        numbers = [n for n, source in used.items() if source.held_out or fields[n] == field]
        pieces += _values_of(catalogue, field, numbers, notes)
    return pieces


def _values_of(
    catalogue: Catalogue, field: str, inputs: Sequence[int], notes: Counter[str]
) -> Iterator[Links]:
    """The index has no fields, so this reads the head of each sample of these inputs."""
    seen = set[str]()
    having = lacking = 0
    for number in inputs:
        for tar in range(*catalogue.first_parts[number : number + 2]):
            rows, owners, digests = catalogue.openers(tar), [], []
            for row, document in zip(rows.tolist(), catalogue.heads(tar, rows), strict=True):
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


def _values(document: Document, field: str) -> list[str]:
    """As text, since one table has 7 where another has "7". Each entry of a list counts."""
    value: object = {"id": document.id, "source": document.source, **document.extra}
    for key in [field] if field in document.extra else field.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return [
        str(int(entry) if isinstance(entry, float) and entry.is_integer() else entry)
        for entry in (value if isinstance(value, list) else [value])
        if entry not in (None, "")
    ]


def _hashed(digests: pa.Array) -> Ints:
    words = digests.to_numpy(zero_copy_only=False).astype("S32").view("<u8").reshape(-1, 4)
    keys = np.zeros(len(words), np.uint64)
    for word in words.T:
        keys = (keys ^ word) * _ODD
        keys ^= keys >> np.uint64(32)
    return keys


def hold_out(
    catalogue: Catalogue,
    inputs: Sequence[Input],
    settings: PackSettings,
    values: Sequence[Links],
    notes: Counter[str],
    copies: Copies = tuple,
) -> Ints:
    """Whether each sample is held out: if its group's lot is below its input's share."""
    trained = {
        n: source for n, source in enumerate(inputs) if source.weight and not source.held_out
    }
    # Inputs without a share of their own are drawn from as one.
    pools = [
        ([n for n, source in trained.items() if source.validation is None], settings.validation)
    ]
    pools += [
        ([n], source.validation) for n, source in trained.items() if source.validation is not None
    ]
    if not any(numbers and share for numbers, share in pools):
        return catalogue.samples_of([])

    group = _groups(catalogue, links(catalogue, inputs, values, copies))
    held, barred = np.zeros((2, group.max() + 1), bool)
    barred[
        group[catalogue.samples_of([n for numbers, share in pools if not share for n in numbers])]
    ] = 1
    lots = _lots(catalogue, group, values, settings.seed)
    for numbers, share in pools:
        if not (numbers and share):
            continue
        sizes = np.bincount(group[catalogue.samples_of(numbers)], minlength=len(held))
        eligible = (sizes > 0) & (sizes <= max(1, round(share * sizes.sum()))) & ~barred
        drawn = eligible & (lots < share)
        # By chance, a few groups may all fall on one side.
        if eligible.any() and not sizes[held | drawn].any():
            drawn[np.where(eligible, lots, 1).argmin()] = True
        elif drawn.sum() == np.count_nonzero(sizes) > 1:
            drawn[np.where(drawn, lots, -1).argmax()] = False
        held |= drawn
        names, count = [inputs[n].name for n in numbers], int(sizes[held].sum())
        if not count:
            raise _nothing_held(share, names, sizes[~barred])
        if abs(count - share * sizes.sum()) > max(_FEW, share * sizes.sum() / 2):
            note = (
                f"sample(s) of {', '.join(names)} held out, {count / sizes.sum():.1%} where "
                f"--validation is {share:g}, as linked samples go together; --seed draws again"
            )
            notes[note] += count
    result: Ints = held[group] & catalogue.samples_of(list(trained))
    edges = catalogue.source_starts
    for number in (n for numbers, share in pools if share for n in numbers):
        if not result[edges[number] : edges[number + 1]].any():
            note = f"sample(s) of {inputs[number].name}, of which --validation drew none"
            notes[note] += edges[number + 1] - edges[number]
    return result


def _lots(
    catalogue: Catalogue, group: Ints, values: Sequence[Links], seed: int
) -> NDArray[np.float64]:
    """For each group a number from 0 to below 1, which no sample outside it can change.

    It is drawn from the group's least value of a field, or else from its least identity. So a
    patient or an image keeps its side when it gains samples.
    """
    starts = catalogue.starts(SAMPLE)[:-1]
    keys = np.full(group.max() + 1, np.iinfo(np.uint64).max, np.uint64)
    identities = np.concatenate(list(_identities(catalogue)))[starts]
    np.minimum.at(keys, group, identities.astype(np.uint64) | np.uint64(1 << 63))
    for documents, hashes in values:
        np.minimum.at(keys, group[np.searchsorted(starts, documents)], hashes >> np.uint64(1))
    keys ^= np.uint64(int(digest(seed)[:16], 16))
    for _ in range(3):
        keys *= _ODD
        keys ^= keys >> np.uint64(32)
    keys >>= np.uint64(11)
    return keys / 2.0**53


def _identities(catalogue: Catalogue) -> Iterator[Ints]:
    """Of each part's documents. In older indexes, the file's name and the record stand in."""
    for index in catalogue.indexes(["identity", "source", "record"]):
        if "identity" in index.column_names and not index["identity"].null_count:
            yield index["identity"].to_numpy()
            continue
        sources = index["source"].combine_chunks().dictionary_encode()
        names = [name.rpartition("/")[2].encode() for name in sources.dictionary.tolist()]
        files = np.array(list(map(storage.crc32, names)), np.uint32)
        yield files[sources.indices] + index["record"].to_numpy().astype(np.uint32)


def _nothing_held(share: float, names: Sequence[str], sizes: Ints) -> SettingsError:
    why = "each such group reaches into an input with a share of 0; give that one a share"
    if sizes.any():
        why = f"the smallest such group has {sizes[sizes > 0].min():,}; raise it"
    return SettingsError(
        f"--validation {share:g} holds out nothing of {', '.join(names)}: samples that share "
        f"media, a record or a value of --validation-by stay together, and {why}. Copies count as "
        "the same media; see --max-distance"
    )


def overlapping(
    catalogue: Catalogue,
    inputs: Sequence[Input],
    values: Sequence[Links],
    held: Ints,
    copies: Copies = tuple,
) -> Ints:
    """Whether each sample has the record, a media file or a value of one of the `held` samples."""
    if not held.any():
        return held
    documents, keys = links(catalogue, inputs, values, copies)
    samples = ((catalogue.columns["opens"] == SAMPLE).cumsum(dtype=np.int32) - 1)[documents]
    # Not `np.isin`, which would sort the keys of all the training samples.
    taken = np.unique(keys[held[samples]])
    shared = taken[np.searchsorted(taken, keys).clip(max=len(taken) - 1)] == keys
    result = np.zeros(len(held), bool)
    result[samples[shared]] = True
    return result


def _groups(catalogue: Catalogue, linked: Links) -> Ints:
    """A number for each sample, equal for those that a chain of shared keys links."""
    documents, keys = linked
    del linked
    order = np.argsort(keys)
    keys, documents = keys[order], documents[order]
    same = np.flatnonzero(keys[1:] == keys[:-1])
    # The documents of a pair share their record, so the first stands for both.
    group = components(int(catalogue.part_starts[-1]), documents[same], documents[same + 1])
    result: Ints = group[catalogue.starts(SAMPLE)[:-1]]
    return result
