"""The `precompute` stage: from encoded samples to encoded samples."""

import os
from functools import cached_property
from typing import Any

import numpy as np
from msgspec import structs
from transformers import AutoConfig

from mmprep import storage
from mmprep.encode.digests import code_digest
from mmprep.encode.plan import EncodePart, EncodeWork
from mmprep.encode.reuse import EncodeReuse
from mmprep.encode.survey import USE, Survey
from mmprep.errors import RunError, SettingsError
from mmprep.format.encoded import PART_FILES
from mmprep.format.manifest import (
    DENSE_PARTS,
    MEDIA_STORE,
    EncodeManifest,
    File,
    ReferenceModel,
    digest,
    read_manifest,
    reading,
    require_whole,
)
from mmprep.format.media_store import KEY, is_store_file
from mmprep.format.model import ModelInfo
from mmprep.jobs.folder import OutputFolder
from mmprep.jobs.options import LIMITS, RunOptions
from mmprep.jobs.output import PartOutput
from mmprep.jobs.progress import format_bytes
from mmprep.jobs.stage import Stage, StagePlan
from mmprep.jobs.tally import Totals
from mmprep.media.versions import key_of
from mmprep.models.pretrained import pretrained
from mmprep.models.sizes import sizes_of
from mmprep.precompute.checkpoint import chosen_device, gpus_for, weights_version
from mmprep.precompute.encoders import Encoders
from mmprep.precompute.outlook import Outlook, bytes_a_placeholder
from mmprep.precompute.parts import PartPrecomputer, on_device, samples_in, source_of_key
from mmprep.precompute.settings import PrecomputeSettings
from mmprep.stream.check import check_model


class PrecomputeStage(Stage[EncodeWork, EncodeManifest]):
    manifest_type = EncodeManifest
    patterns = PART_FILES
    reuses = True
    settings: PrecomputeSettings

    def __init__(self, encoded: str, settings: PrecomputeSettings) -> None:
        self.encoded, self.folder = (
            read_manifest(encoded, EncodeManifest),
            storage.absolute(encoded),
        )
        require_whole(self.folder, self.encoded)
        info = self.encoded.model
        if not settings.is_asked:
            raise SettingsError(
                "there is nothing to precompute; add --features or --reference-logprobs"
            )
        if info.generation or (settings.features and not info.model_type):
            what = "a video generator" if info.generation else "a composed model"
            raise SettingsError(f"{encoded} is for {what}, which transformers cannot run")
        if settings.features and info.features:
            raise SettingsError(f"{encoded} holds features already; remove --features")
        if settings.reference_logprobs and not self.encoded.is_judged():
            raise SettingsError(
                f"{encoded} holds no preference pairs or KTO answers; remove --reference-logprobs"
            )
        name = os.path.expanduser(settings.model or info.name)
        name = storage.absolute(name) if storage.is_folder(name) else name
        self.settings, self._alone = settings.replace(model=name), False
        self._version = digest(weights_version(name))

    @property
    def name(self) -> str:
        return "precompute"

    @cached_property
    def worker_imports(self) -> tuple[str, ...]:
        return (__name__,)

    @property
    def wants_gpu(self) -> bool:
        return self.settings.device.startswith(("auto", "cuda"))

    def suited(self, options: RunOptions) -> RunOptions:
        """Each worker holds the model, so there is one for each GPU, or else just this process."""
        if options.engine != "local" or options.workers:
            return options
        if (gpus := gpus_for(self.settings.device)) > 1:
            return options.replace(workers=gpus)
        return options.without(LIMITS).replace(engine="in-process")

    def expect(self, output: str, options: RunOptions) -> None:
        if output == self.folder:
            raise SettingsError(f"{output} is precompute's own input; choose another folder")
        self._alone, self._output, self._options = options.engine == "in-process", output, options

    def require_independent(self, output: str) -> None:
        old = OutputFolder(output).job()
        if old and old.settings and "model" in old.settings and "store" in old.settings:
            raise SettingsError(f"{output} is the output of `mmprep encode`; choose another folder")

    def plan(self) -> StagePlan[EncodeWork]:
        several = self.encoded.counts.kept < sum(part.count or 0 for part in self.encoded.parts)

        def count(part: File) -> int:
            return len(samples_in(self.folder, part)) if several else part.count or 0

        with reading({self.folder: self.encoded.digest()}):
            counts = list(storage.each(count, self.encoded.parts, self.folder))
        parts = [
            EncodePart(number, storage.join(self.folder, part.name), range(count), part)
            for number, (part, count) in enumerate(zip(self.encoded.parts, counts, strict=True))
        ]
        return StagePlan(parts, "samples")

    def inputs(self) -> dict[str, Any]:
        return {"encoded samples": self.encoded.digest(), "weights": self._version}

    @cached_property
    def _model(self) -> Any:
        model = on_device(self.settings, self._version, chosen_device(self.settings.device))
        check_model(self.folder, self.encoded.model, model, packed=False)
        return model

    @cached_property
    def info(self) -> ModelInfo:
        """Of the output. This loads the weights, and tries them."""
        info, model = self.encoded.model, self._model
        sizes = info.sizes or sizes_of(model.config, info.media, in_tokens=False)
        if not self.settings.features:
            return structs.replace(info, sizes=sizes)
        device = chosen_device(self.settings.device)
        layouts = Encoders(model, info, device).layouts()
        alone = tuple(kind for kind in info.alone if kind not in layouts)
        batching = info.batching and structs.replace(info.batching, alone=alone)
        return structs.replace(
            info, media={**info.media, **layouts}, sizes=sizes, batching=batching
        )

    @cached_property
    def _worker(self) -> PartPrecomputer:
        given = self.folder, self.encoded, self.settings, self._version
        return PartPrecomputer(*given, self.info, self._alone)

    def __getstate__(self) -> dict[str, Any]:
        """The workers need the GPU's memory for models of their own."""
        state = {**vars(self), "_worker": self._worker}
        if (model := state.pop("_model", None)) is not None:
            model.cpu()
        return state

    def forecast(self) -> tuple[Outlook, int | None]:
        """With the bytes of a placeholder's features. It loads no weights."""
        info, config = self.encoded.model, pretrained(AutoConfig, self.settings.model)
        sizes = info.sizes or sizes_of(config, info.media, in_tokens=False)
        if info.features:
            sizes = structs.replace(sizes, encoders={})
        each = bytes_a_placeholder(config, self.settings.dtype) if self.settings.features else None
        return Outlook.of(self.folder, self.encoded, sizes), each

    def outlook(self) -> list[str]:
        outlook, each = self.forecast()
        lines = list(outlook.lines(each, self.settings.reference_logprobs))
        if self.settings.features and self.info.features.keys() < self.info.media.keys():
            lines.append(
                "this model takes no stored features of sound, so any sound stays as it is"
            )
        free, held = storage.free_bytes(self._output), OutputFolder(self._output).size()
        if self._options.check_disk and free is not None and outlook.size(each) > free + held:
            raise RunError(
                f"{lines[0]}, but the disk of {self._output} has {format_bytes(free)} free; choose "
                "another folder, or --no-check-disk starts anyway"
            )
        return lines

    def _encoder_digest(self) -> str:
        source = self.encoded.encoder or self.encoded.digest()
        own = [self.settings.saved(), self._version, code_digest("precompute", "stream")]
        return digest([source, self.encoded.reference or None, own])

    def require_able(self) -> None:
        assert self.info

    def reuse(self, plan: StagePlan[EncodeWork], output: str, cold: bool) -> EncodeReuse:
        parts = [part for part in plan.parts if isinstance(part, EncodePart)]
        return EncodeReuse(parts, self._survey, True, self._encoder_digest(), output, cold)

    def _survey(self) -> Survey:
        def survey(part: File) -> Survey:
            samples = samples_in(self.folder, part)
            prints = [
                rows[0].fingerprint or key_of([part.crc32, rows[0].key]).encode()
                for rows in samples
            ]
            uses = [
                (number, source_of_key(key), 0)
                for number, rows in enumerate(samples)
                for key in rows[0].stored_keys
                or [r.encode() for row in rows for r in row.media_refs]
            ]
            return Survey(np.array(prints, KEY), np.array(uses, USE), "", "", -1)

        with reading({self.folder: self.encoded.digest()}):
            return Survey.joined(storage.each(survey, self.encoded.parts, self.folder))

    def run(self, part: EncodeWork, out: PartOutput) -> None:
        self._worker.run(part, out)

    def remarks(self, totals: Totals, probe: bool) -> list[str]:
        taken = f"{totals.reused:,} of the {totals.counts.kept:,} samples were taken over"
        encoded = f"{totals.decoded:,} media item(s) went through the encoders"
        return [taken] * bool(totals.reused) + [encoded] * self.settings.features

    def finish(self, plan: StagePlan[EncodeWork], **common: Any) -> EncodeManifest:
        source, info = self.encoded, self.info
        stored = any(is_store_file(file.name) for file in common["indexes"])
        others = {*source.requires} - {*source.model.requires(), DENSE_PARTS, MEDIA_STORE}
        reference = source.reference
        if self.settings.reference_logprobs:
            reference = ReferenceModel(
                self.settings.model, digest([self._version, self.settings.dtype])
            )
        return EncodeManifest(
            **common,
            requires=[*info.requires(), DENSE_PARTS, *[MEDIA_STORE] * stored, *sorted(others)],
            model=info,
            vocabulary=source.vocabulary,
            encoder=self._encoder_digest(),
            roles=source.roles,
            reference=reference,
        )
