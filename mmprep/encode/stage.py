"""The `encode` stage."""

import os
from collections import deque
from collections.abc import Container, Iterable, Iterator
from functools import cached_property, lru_cache
from importlib.util import find_spec
from itertools import islice, product
from typing import TYPE_CHECKING, Any

from msgspec import structs

from mmprep import storage
from mmprep.encode.lengths import describe, measure
from mmprep.encode.plan import EncodePart, plan_encoding
from mmprep.encode.sample import encode_sample
from mmprep.encode.settings import EncodeSettings
from mmprep.errors import BadSample, SettingsError
from mmprep.format.encoded import (
    EncodedDocument,
    IndexRow,
    dump_index,
    index_name,
    part_name,
    record_key,
)
from mmprep.format.identity import identity_of
from mmprep.format.manifest import (
    MANIFEST,
    EncodeManifest,
    File,
    IngestManifest,
    Manifest,
    digest,
    read_listed,
    read_manifest,
    reading,
    require_whole,
)
from mmprep.format.records import end_tar
from mmprep.format.rejects import Reject
from mmprep.format.samples import read_media_counts, read_samples
from mmprep.format.tables import read_table
from mmprep.format.vocabulary import vocabulary_digest, vocabulary_in
from mmprep.jobs.output import PartOutput
from mmprep.jobs.stage import Stage, StagePlan
from mmprep.jobs.tally import Totals
from mmprep.media.source import changed_since_ingest
from mmprep.models.budgets import Budgets
from mmprep.models.model import Model
from mmprep.sample import Sample

if TYPE_CHECKING:
    from mmprep.generation.encoder import GenerationEncoder


_AHEAD = 8
_AHEAD_BYTES = 4 << 20
_PARTS_MET = {"image": ("image",), "video": ("video", "image"), "audio": ("audio", "speech")}
"""The parts of a model whose budgets each kind of media may meet. Listed frames are images."""


def load_encoder(settings: EncodeSettings) -> "Model | GenerationEncoder":
    if settings.generate:
        from mmprep.generation.load import load_generation_encoder

        return load_generation_encoder(settings.model, settings.for_generation())
    from mmprep.models.load import load_model

    return load_model(settings.model, settings)


class EncodeStage(Stage[EncodePart, EncodeManifest]):
    manifest_type = EncodeManifest
    patterns = ("part-*.tar", "part-*.parquet")
    settings: EncodeSettings

    def __init__(
        self,
        samples: str,
        settings: EncodeSettings,
        encoder: "Model | GenerationEncoder | None" = None,
    ) -> None:
        """`encoder` is what `load_encoder` gives for the settings, if it is at hand."""
        self._encoder = encoder
        self.samples = read_manifest(samples, IngestManifest)
        self.folder = storage.absolute(samples)
        require_whole(self.folder, self.samples)
        self._digest = self.samples.digest()
        annotations = self.samples.inputs.get("annotations", ())
        self._annotations: dict[str, str] = {name: known for name, known, *_ in annotations}
        self._changed: dict[str, bool] = {}
        self._locations = (storage.join(self.folder, ""), *self.samples.locations)
        settings.refuse(settings.inapplicable())
        self.settings = settings.resolved(os.getcwd())
        if settings.video_decoder == "decord" and not find_spec("decord"):
            raise SettingsError("--video-decoder decord needs it: pip install 'mmprep[decord]'")

    @cached_property
    def worker_imports(self) -> tuple[str, ...]:
        """Text needs no torch. The first part is a guess: what it misses is imported later."""
        first = [storage.join(self.folder, part.name) for part in self.samples.parts[:1]]
        if self.settings.generate:
            return __name__, "mmprep.generation.encoder"
        if any(counts.any() for path in first for counts in read_media_counts(path).values()):
            return __name__, "mmprep.models.families", "torch"
        return (__name__,)

    @cached_property
    def encoder(self) -> "Model | GenerationEncoder":
        """Loaded once, in the parent. Workers get it with the stage."""
        encoder = self._encoder or load_encoder(self.settings)
        self.settings.refuse(encoder.inapplicable)
        return encoder

    def plan(self) -> StagePlan[EncodePart]:
        settings, remedy = self.settings, "Lower the pixel, tile or frame budgets"
        if settings.store == "decoded":
            remedy = "Add --store compact, or lower the pixel, tile or frame budgets"
        return plan_encoding(self.folder, self.samples, settings.seed, settings.limit, remedy)

    def inputs(self) -> dict[str, Any]:
        return {"samples": self._digest, "checkpoint": digest(self.encoder.info.identity())}

    def relabelled(self, old: Manifest) -> EncodeManifest | None:
        """If only budgets differ, and they are for media that the samples do not have."""
        if not (isinstance(old, EncodeManifest) and isinstance(model := self.encoder, Model)):
            return None
        settings, before = self.settings.saved(), self.settings.saved_defaults() | old.settings
        changed = {name for name, value in settings.items() if before.get(name) != value}
        if not changed or not changed <= set(Budgets.__struct_fields__):
            return None
        inputs, new = self.inputs(), model.info
        if {**old.inputs, "checkpoint": ""} != {**inputs, "checkpoint": ""}:
            return None
        met = {part for kind in self._kinds() for part in _PARTS_MET.get(kind, ())}
        if any(changed & set(part.budgets) for kind, part in model.media.items() if kind in met):
            return None
        idle = {kind: values for kind, values in new.processor.items() if kind not in met}
        moved = structs.replace(
            old.model, processor=old.model.processor | idle, settings=new.settings
        )
        if digest(moved) != digest(new):
            return None
        return structs.replace(old, settings=settings, inputs=inputs, model=new)

    def may_be_mended(self, output: str, rejects: Iterable[Reject]) -> bool:
        """Only if a file is back or newer, since most large datasets have a few bad ones."""
        reasons = {(reject.source, reject.record): reject.reason for reject in rejects}
        manifests = [storage.join(folder, MANIFEST) for folder in (self.folder, output)]
        for sample in self._samples_from(reasons.keys()):
            paths = [file.path for file in sample.files()]
            if not all(map(self._is_allowed, paths)):
                continue
            if reasons[sample.source, sample.record] == "missing_media":
                if all(map(storage.exists, paths)):
                    return True
            elif any(storage.changed_after(*pair) for pair in product(paths, manifests)):
                return True
        return False

    def _samples_from(self, origins: Container[tuple[str, int]]) -> Iterator[Sample]:
        for part in self.samples.parts:
            table = read_table(path := storage.join(self.folder, part.name), ["source", "record"])
            listed = zip(table["source"].to_pylist(), table["record"].to_pylist(), strict=True)
            yield from read_samples(path, [n for n, pair in enumerate(listed) if pair in origins])

    def _is_allowed(self, path: str) -> bool:
        return not storage.is_remote(path) or storage.lies_under(path, self._locations)

    def _kinds(self) -> set[str]:
        """Of media, as the model will see them."""
        paths = [storage.join(self.folder, part.name) for part in self.samples.parts if part.count]
        tables = storage.each(read_media_counts, paths, self.folder)
        kinds = {kind for table in tables for kind, counts in table.items() if counts.any()}
        return kinds | {"video"} if "image" in kinds and self.settings.image_as_video else kinds

    def run(self, part: EncodePart, out: PartOutput) -> None:
        with reading({self.folder: self._digest}):
            table = part.table
            data = _table(self.folder, table.name, table.size, table.crc32) if table else None
            self._write(part, read_samples(part.path, part.rows, data), out)

    def _write(self, part: EncodePart, samples: Iterable[Sample], out: PartOutput) -> None:
        name, index = part_name(part.number), list[IndexRow]()
        with out.open(name) as tar:
            for sample in _read_ahead(samples):
                for document in out.attempt(sample, self._encode) or ():
                    key = record_key(part.number, len(index))
                    index.append(document.write(tar, key, identity_of(sample)))
                    measure(out.receipt.tally.lengths, document)
            end_tar(tar)
        if index:
            out.list_part(name, tar, len(index))
            out.write_index(index_name(name), dump_index(index))

    def _encode(self, sample: Sample, notes: set[str]) -> list[EncodedDocument]:
        for file in sample.files():
            if not self._is_allowed(file.path):
                raise BadSample(
                    "remote_media", f"{file.path[:200]} is a URL; ingest again with --allow-remote"
                )
            # The first release kept no checksums of a tar's members, only the digest of the tar.
            if file.path == sample.source and file.crc32 is None and self._has_changed(file.path):
                raise changed_since_ingest(file)
        compact = self.settings.store == "compact"
        if not isinstance(self.encoder, Model):
            return self.encoder.encode(sample, notes, compact)
        return encode_sample(sample, self.encoder, notes, self.settings.seed, compact)

    def _has_changed(self, tar: str) -> bool:
        if tar not in self._changed:
            known = self._annotations.get(tar) if storage.file_size(tar) else None
            self._changed[tar] = bool(known) and known != storage.content_digest(tar, True)
        return self._changed[tar]

    def remarks(self, totals: Totals, probe: bool) -> list[str]:
        model = self.encoder
        return describe(totals.lengths, model, probe) if isinstance(model, Model) else []

    def finish(self, plan: StagePlan[EncodePart], **common: Any) -> EncodeManifest:
        encoder, info = self.encoder, self.encoder.info
        if isinstance(encoder, Model):
            ids = vocabulary_in(encoder.tokenizer.definition)
            common["vocabulary"] = vocabulary_digest(ids, info.vocab_size)
        return EncodeManifest(**common, requires=info.requires(), model=info)


@lru_cache(1)
def _table(folder: str, name: str, size: int, crc32: int) -> bytes:
    """Kept, since a worker's next part mostly comes from the same table."""
    return read_listed(folder, File(name, size, crc32))


def _read_ahead(samples: Iterable[Sample]) -> Iterator[Sample]:
    """The disk fetches the next samples' files while this one's are decoded."""
    waiting = deque[Sample]()
    for sample in samples:
        for file in islice(sample.files(), _AHEAD):
            storage.expect(
                file.path, file.offset or 0, min(file.size or _AHEAD_BYTES, _AHEAD_BYTES)
            )
        waiting.append(sample)
        if len(waiting) > _AHEAD:
            yield waiting.popleft()
    yield from waiting
