"""What a worker of `encode` does: the parts, and before them the media that they share."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import islice, repeat
from typing import TYPE_CHECKING

from mmprep import storage
from mmprep.encode.earlier import EarlierSample, earlier_samples
from mmprep.encode.lengths import measure
from mmprep.encode.plan import EncodePart, EncodeWork, SharedMedia
from mmprep.encode.roles import role_notes
from mmprep.encode.sample import encode_media, encode_sample
from mmprep.encode.settings import EncodeSettings
from mmprep.encode.survey import fingerprint_of
from mmprep.errors import BadSample
from mmprep.format.encoded import (
    EncodedDocument,
    IndexRow,
    dump_index,
    index_name,
    part_name,
)
from mmprep.format.identity import identity_of
from mmprep.format.manifest import (
    File,
    read_listed,
    reading,
)
from mmprep.format.measures import SampleMeasures, dump_measures, measures_name
from mmprep.format.samples import read_samples
from mmprep.jobs.output import PartOutput
from mmprep.jobs.tally import Tally
from mmprep.media.cache import DryCache, MediaCache, SegmentWriter
from mmprep.media.source import changed_since_ingest
from mmprep.media.versions import source_of
from mmprep.models.model import Model
from mmprep.sample import Media, Sample

if TYPE_CHECKING:
    from mmprep.generation.encoder import GenerationEncoder


_AHEAD = 8
_AHEAD_BYTES = 4 << 20

_Result = tuple[list[EncodedDocument], list[str], list[bytes]]
"""A sample's documents, its notes, and the keys that it needs of the store."""
_Work = tuple[Sample, EarlierSample | None]


@dataclass(frozen=True)
class PartEncoder:
    encoder: "Model | GenerationEncoder"
    settings: EncodeSettings
    digests: Mapping[str, str]
    """Its `media_digests`."""
    folder: str
    samples_digest: str
    locations: tuple[str, ...]
    annotations: Mapping[str, str]
    """These four are of the samples: the last has the digest of each annotation file."""
    _changed: dict[str, bool] = field(default_factory=dict)

    def run(self, part: EncodeWork, out: PartOutput) -> None:
        with reading({self.folder: self.samples_digest}), SegmentWriter(out) as segment:
            cache = MediaCache(part.supplies.stock, segment, self.digests)
            if isinstance(part, SharedMedia):
                self._share(part, cache, out)
            else:
                self._write(part, cache, out)
            out.receipt.tally.decoded = cache.decoded

    def _samples(self, part: EncodePart) -> Iterator[Sample]:
        table = part.table
        data = _table(self.folder, table.name, table.size, table.crc32) if table else None
        return read_samples(part.path, part.rows, data)

    def _share(self, shared: SharedMedia, cache: MediaCache, out: PartOutput) -> None:
        sources, settings = set(shared.sources.tolist()), self.settings

        def decode(sample: Sample, notes: set[str]) -> None:
            def wanted(media: Media) -> bool:
                return source_of(media, sample.source) in sources

            with suppress(BadSample):  # Its own part rejects it.
                self._begin(sample, cache)
                if isinstance(self.encoder, Model):
                    encode_media(sample, wanted, self.encoder, settings.seed, self._compact, cache)
                elif wanted(next(sample.media())):
                    self.encoder.encode(sample, notes, self._compact, cache)

        samples = (sample for part in shared.samples for sample in self._samples(part))
        for sample, _ in _read_ahead(zip(samples, repeat(None))):
            out.attempt(sample, decode)
        out.receipt.tally = Tally()

    def _write(self, part: EncodePart, cache: MediaCache, out: PartOutput) -> None:
        name, index, supplies = part_name(part.number), list[IndexRow](), part.supplies
        samples = zip(self._samples(part), earlier_samples(supplies, part.count), strict=True)

        def encode(earlier: EarlierSample | None, sample: Sample, notes: set[str]) -> _Result:
            if earlier and (documents := earlier.measured(sample)):
                notes.update(earlier.rows[0]["notes"])
                out.receipt.tally.reused += 1
                return documents, sorted(notes), earlier.rows[0]["stored_keys"]
            documents = self._encode(sample, notes, cache)
            return documents, sorted(notes), [key.encode() for key in dict.fromkeys(cache.used)]

        measures = list[SampleMeasures | None]()
        with out.open(name) as file:
            for number, (sample, earlier) in enumerate(_read_ahead(samples)):
                if not (encoded := out.attempt(sample, partial(encode, earlier))):
                    continue
                first, identity = len(index), identity_of(sample)
                for document in encoded[0]:
                    index.append(document.write(file, part.number, len(index), identity))
                    measure(out.receipt.tally.lengths, document)
                    if isinstance(self.encoder, Model):
                        out.receipt.tally.note(role_notes(document))
                row, known = index[first], supplies.fingerprints
                row.fingerprint = fingerprint_of(sample, {}) if known is None else known[number]
                _, row.notes, row.stored_keys = encoded
                measures.append(SampleMeasures.of(sample, encoded[0][0].measures))
                measures += [None] * (len(index) - len(measures))
        if index:
            out.list_part(name, file, len(index))
            out.write_index(index_name(name), dump_index(index))
            out.write_index(measures_name(name), dump_measures(measures))

    @property
    def _compact(self) -> bool:
        return self.settings.store == "compact"

    def _begin(self, sample: Sample, cache: MediaCache) -> None:
        cache.begin(sample.source)
        for file in sample.files():
            if not storage.is_allowed(file.path, self.locations):
                raise BadSample(
                    "remote_media", f"{file.path[:200]} is a URL; ingest again with --allow-remote"
                )
            # The first release kept no checksums of a tar's members, only the digest of the tar.
            if file.path == sample.source and file.crc32 is None and self._has_changed(file.path):
                raise changed_since_ingest(file)

    def _encode(self, sample: Sample, notes: set[str], cache: MediaCache) -> list[EncodedDocument]:
        self._begin(sample, cache)
        if not isinstance(self.encoder, Model):
            return self.encoder.encode(sample, notes, self._compact, cache)
        return encode_sample(sample, self.encoder, notes, self.settings.seed, self._compact, cache)

    def would_decode(self, part: EncodePart) -> Iterator[bool]:
        """For each of its samples. It decodes and writes nothing."""
        cache = DryCache(part.supplies.stock, self.digests)
        for sample in self._samples(part):
            before, shows = cache.decoded, any(sample.media())
            if shows and isinstance(self.encoder, Model) and self.encoder.exchange:
                cache.decoded += 1  # Its processor takes the media together with the text.
            elif shows:
                with suppress(BadSample):
                    self._encode(sample, set(), cache)
            yield cache.decoded > before

    def _has_changed(self, tar: str) -> bool:
        if tar not in self._changed:
            known = self.annotations.get(tar) if storage.file_size(tar) else None
            self._changed[tar] = bool(known) and known != storage.content_digest(tar, True)
        return self._changed[tar]


@lru_cache(1)
def _table(folder: str, name: str, size: int, crc32: int) -> bytes:
    """Kept, since a worker's next part mostly comes from the same table."""
    return read_listed(folder, File(name, size, crc32))


def _read_ahead(samples: Iterable[_Work]) -> Iterator[_Work]:
    """The disk fetches the next samples' files while this one's are decoded."""
    waiting = deque[_Work]()
    for sample, earlier in samples:
        for file in () if earlier else islice(sample.files(), _AHEAD):
            storage.expect(
                file.path, file.offset or 0, min(file.size or _AHEAD_BYTES, _AHEAD_BYTES)
            )
        waiting.append((sample, earlier))
        if len(waiting) > _AHEAD:
            yield waiting.popleft()
    yield from waiting
