"""The `encode` stage."""

import os
from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from msgspec import UNSET, structs

from mmprep import storage
from mmprep.encode.digests import encoder_digest, media_digests
from mmprep.encode.lengths import describe
from mmprep.encode.model_cache import cached
from mmprep.encode.parts import PartEncoder
from mmprep.encode.plan import EncodePart, EncodeWork, chosen_rows, plan_encoding
from mmprep.encode.reuse import EncodeReuse
from mmprep.encode.roles import roles_from
from mmprep.encode.settings import EncodeSettings
from mmprep.encode.survey import Survey, survey_tables
from mmprep.errors import SettingsError
from mmprep.format.encoded import PART_FILES
from mmprep.format.manifest import (
    DENSE_PARTS,
    MEDIA_STORE,
    EncodeManifest,
    IngestManifest,
    Manifest,
    digest,
    read_any_manifest,
    read_manifest,
    reading,
    require_whole,
)
from mmprep.format.media_store import is_store_file
from mmprep.format.rejects import Reject
from mmprep.format.samples import read_media_counts
from mmprep.format.vocabulary import vocabulary_digest, vocabulary_in
from mmprep.jobs.options import RunOptions
from mmprep.jobs.output import PartOutput
from mmprep.jobs.stage import Stage, StagePlan
from mmprep.jobs.tally import Totals
from mmprep.models.budgets import Budgets
from mmprep.models.model import Model

if TYPE_CHECKING:
    from mmprep.generation.encoder import GenerationEncoder


_PARTS_MET = {"image": ("image",), "video": ("video", "image"), "audio": ("audio", "speech")}
"""The parts of a model whose budgets each kind of media may meet. Listed frames are images."""
FORESEEN = 1000
"""Samples whose media a dry run looks up."""


def load_encoder(settings: EncodeSettings) -> "Model | GenerationEncoder":
    return cached(settings, partial(_load_encoder, settings))


def _load_encoder(settings: EncodeSettings) -> "Model | GenerationEncoder":
    if settings.generate:
        from mmprep.generation.load import load_generation_encoder

        return load_generation_encoder(settings.model, settings.for_generation())
    from mmprep.models.load import load_model

    return load_model(settings.model, settings)


class EncodeStage(Stage[EncodeWork, EncodeManifest]):
    manifest_type = EncodeManifest
    patterns = PART_FILES
    reuses = True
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
        self._survey: Survey | None = None
        self._processes = 1
        self._locations = (storage.join(self.folder, ""), *self.samples.locations)
        settings.refuse(settings.inapplicable())
        self.settings = settings.resolved(os.getcwd())
        if settings.video_decoder == "decord" and not find_spec("decord"):
            raise SettingsError("--video-decoder decord needs it: pip install 'mmprep[decord]'")

    @cached_property
    def worker_imports(self) -> tuple[str, ...]:
        """Text needs no torch, nor do compact images. The first table is only a guess."""
        first = [storage.join(self.folder, part.name) for part in self.samples.parts[:1]]
        if self.settings.generate:
            return __name__, "mmprep.generation.encoder"
        kinds = _kinds_in(map(read_media_counts, first))
        decoded = kinds - {"image"} if self.settings.store == "compact" else kinds
        return __name__, *["mmprep.models.families"] * bool(kinds), *["torch"] * bool(decoded)

    @cached_property
    def encoder(self) -> "Model | GenerationEncoder":
        """Loaded once, in the parent. Workers get it with the stage."""
        encoder = self._encoder or load_encoder(self.settings)
        self.settings.refuse(encoder.inapplicable)
        return encoder

    @cached_property
    def _worker(self) -> PartEncoder:
        listed = self.samples.inputs.get("annotations", ())
        return PartEncoder(
            *(self.encoder, self.settings, media_digests(self.encoder, self.settings)),
            *(self.folder, self._digest, self._locations),
            {name: known for name, known, *_ in listed},
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_worker": self._worker, "_survey": None}

    def _encoder_digest(self) -> str:
        return encoder_digest(self.encoder, self.settings.saved(), self.encoder.info)

    def plan(self) -> StagePlan[EncodeWork]:
        settings, remedy = self.settings, "Lower the pixel, tile or frame budgets"
        if settings.store == "decoded":
            remedy = "Add --store compact, or lower the pixel, tile or frame budgets"
        return plan_encoding(self.folder, self.samples, settings.seed, settings.limit, remedy)

    def inputs(self) -> dict[str, Any]:
        return {"samples": self._digest, "checkpoint": digest(self.encoder.info.identity())}

    def expect(self, output: str, options: RunOptions) -> None:
        self._processes = 1 if options.engine == "in-process" else options.worker_count()

    def survey(self) -> Survey:
        """Made once, since it looks at every media file."""
        if self._survey is None:
            tables = chosen_rows(self.samples, self.settings.limit)
            with reading({self.folder: self._digest}):
                self._survey = survey_tables(self.folder, self._locations, tables, self._processes)
        return self._survey

    def versions(self) -> dict[str, str]:
        """Without any file there is none: the media was deleted, or lies on another machine."""
        survey = self.survey() if self._kinds else None
        return {survey.newest: survey.version} if survey and survey.newest else {}

    def memo(self) -> bytes:
        return self._memo_head() + self._survey.dump() if self._survey else b""

    def recall(self, memo: bytes) -> None:
        head = self._memo_head()
        self._survey = Survey.load(memo[len(head) :]) if memo.startswith(head) else None

    def _memo_head(self) -> bytes:
        return digest([self._digest, self.settings.limit]).encode()

    def reuse(self, plan: StagePlan[EncodeWork], output: str, cold: bool) -> EncodeReuse:
        whole = self.plan() if plan.is_trial else plan
        parts = [part for part in whole.parts if isinstance(part, EncodePart)]
        return EncodeReuse(
            parts, self.survey, bool(self._kinds), self._encoder_digest(), output, cold
        )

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
        met = {part for kind in self._kinds for part in _PARTS_MET.get(kind, ())}
        if any(changed & set(part.budgets) for kind, part in model.media.items() if kind in met):
            return None
        idle = {kind: values for kind, values in new.processor.items() if kind not in met}
        moved = structs.replace(
            old.model, processor=old.model.processor | idle, settings=new.settings
        )
        if digest(moved) != digest(new):
            return None
        is_ours = old.encoder == encoder_digest(model, before, old.model)
        encoder = self._encoder_digest() if is_ours else None
        return structs.replace(old, settings=settings, inputs=inputs, model=new, encoder=encoder)

    def may_be_mended(self, output: str, rejects: Iterable[Reject]) -> bool:
        """A file that is back or newer changes the `versions`, if the folder has those."""
        return read_any_manifest(output).versions is UNSET

    @cached_property
    def _kinds(self) -> set[str]:
        """Of media, as the model will see them."""
        paths = [storage.join(self.folder, part.name) for part in self.samples.parts if part.count]
        kinds = _kinds_in(storage.each(read_media_counts, paths, self.folder))
        return kinds | {"video"} if "image" in kinds and self.settings.image_as_video else kinds

    def run(self, part: EncodeWork, out: PartOutput) -> None:
        self._worker.run(part, out)

    def forecast(self, output: str, cold: bool) -> tuple[int, float]:
        """How many samples a run would encode, and about how many of those would decode media."""
        reuse = self.reuse(self.plan(), output, cold)
        count, parts = reuse.to_do(FORESEEN)
        supplied = (part for part in reuse.supplied(parts, ()) if isinstance(part, EncodePart))
        decoding = [found for part in supplied for found in self._worker.would_decode(part)]
        return count, count * sum(decoding) / max(len(decoding), 1)

    def remarks(self, totals: Totals, probe: bool) -> list[str]:
        model = self.encoder
        lines = describe(totals.lengths, model, probe) if isinstance(model, Model) else []
        if totals.reused and not probe:
            lines.append(
                f"{totals.reused:,} of the {totals.counts.kept:,} samples were taken over; "
                f"{totals.decoded:,} media item(s) were decoded"
            )
        return lines

    def finish(self, plan: StagePlan[EncodeWork], **common: Any) -> EncodeManifest:
        encoder, info = self.encoder, self.encoder.info
        if isinstance(encoder, Model):
            ids = vocabulary_in(encoder.tokenizer.definition)
            common["vocabulary"] = vocabulary_digest(ids, info.vocab_size)
        common["versions"] = common["versions"] or {}
        stored = any(is_store_file(file.name) for file in common["indexes"])
        requires = [*info.requires(), DENSE_PARTS, *[MEDIA_STORE] * stored]
        if isinstance(encoder, Model):
            common["roles"], more = roles_from(common["notes"], common["parts"], common["counts"])
            requires += more
        return EncodeManifest(
            **common, requires=requires, model=info, encoder=self._encoder_digest()
        )


def _kinds_in(tables: Iterable[Mapping[str, Any]]) -> set[str]:
    return {kind for table in tables for kind, counts in table.items() if counts.any()}
