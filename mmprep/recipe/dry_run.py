"""What running a recipe would do, why, and about how much disk it needs."""

import os.path
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from mmprep import storage
from mmprep.encode.stage import FORESEEN, EncodeStage
from mmprep.encode.survey import distinct_share
from mmprep.errors import RunError
from mmprep.format.manifest import MEDIA_STORE, read_any_manifest
from mmprep.format.samples import read_media_counts
from mmprep.jobs.folder import OutputFolder
from mmprep.jobs.progress import format_bytes
from mmprep.jobs.stage import Stage
from mmprep.jobs.status import Status, output_status
from mmprep.pack.stage import PackStage
from mmprep.recipe import warnings
from mmprep.recipe.load import Recipe
from mmprep.recipe.run import encode_stages, precompute_stages
from mmprep.recipe.trial import (
    TrialOutput,
    encoded_bytes,
    samples_bytes,
    shards_bytes,
    try_more,
    try_stage,
)


@dataclass(frozen=True)
class Step:
    stage: str
    dataset: str
    """Empty for `pack`."""
    action: Literal["keep", "make", "resume", "replace"]
    why: str
    held: int
    """The bytes of its folder now."""
    size: int | None
    """And afterwards. None if no record of the trial was kept."""
    beside: int = 0
    """The bytes that it writes while its earlier output still stands."""


@dataclass(frozen=True)
class Forecast:
    steps: list[Step]
    free: int | None
    """Bytes on the output's disk; None for object storage."""
    overwrite: bool
    remarks: list[str]
    remedy: str = ""
    """How to need less disk."""

    @property
    def needed(self) -> int:
        """The most bytes that the output holds at any step, beyond those that it holds now."""
        most = grown = 0
        for step in (step for step in self.steps if step.size is not None):
            most = max(most, grown + step.beside)
            grown += (step.size or 0) - step.held
            most = max(most, grown)
        return most

    def __str__(self) -> str:
        rows = [
            (s.action, s.stage, s.dataset, "?" if s.size is None else format_bytes(s.size), s.why)
            for s in self.steps
        ]
        stage, name, size = (max(len(row[column]) for row in rows) for column in (1, 2, 3))
        lines = [f"{a:7}  {b:{stage}}  {c:{name}}  {d:>{size}}  {e}" for a, b, c, d, e in rows]
        if all(step.action == "keep" for step in self.steps):
            return "\n".join([*lines, *self.remarks, "There is nothing to do."])
        least = "at least" if any(step.size is None for step in self.steps) else "about"
        need = f"{least} {format_bytes(self.needed)} more" if self.needed else "no more"
        room = "" if self.free is None else f", and {format_bytes(self.free)} is free"
        lines += [*self.remarks, f"The run needs {need} disk{room}."]
        if self.free is not None and self.needed > self.free:
            lines.append(f"That will not fit. {self.remedy}")
        if not self.overwrite and any(s.action == "replace" and s.dataset for s in self.steps):
            lines.append("Replacing samples or encoded samples needs --overwrite.")
        return "\n".join(lines)


def forecast(recipe: Recipe) -> Forecast:
    """Stages that are not current are tried on a few records, in a temporary folder."""
    with tempfile.TemporaryDirectory(prefix="mmprep-") as scratch:
        dry_run = _DryRun(recipe, scratch)
        ingests, samples = dry_run.ingests()
        encodes, encoded = dry_run.encodes(ingests, samples)
        steps = [*ingests, *encodes, *dry_run.precomputes(encodes, encoded)]
        steps.append(dry_run.pack(encoded))
    folder = recipe.output
    while not storage.is_remote(folder) and not storage.exists(folder):
        folder = os.path.dirname(folder)
    smaller = ["`media: link`"] * (recipe.pack.media == "copy")
    smaller += ["`store: compact`"] * any(d.encode.store == "decoded" for d in recipe.datasets)
    remedy = f"Set {' or '.join(smaller)}, or lower" if smaller else "Lower"
    free, overwrite = storage.free_bytes(folder), recipe.options.overwrite
    return Forecast(steps, free, overwrite, dry_run.remarks, f"{remedy} the media budgets.")


class _DryRun:
    def __init__(self, recipe: Recipe, scratch: str) -> None:
        self.recipe, self.scratch, self.remarks = recipe, scratch, list[str]()
        self._changing = list[str]()
        """The datasets whose encoded folders would be written to."""
        self._growth: dict[str, float] = {}
        """By encoded folder, the size of its features against that of its media."""

    def ingests(self) -> tuple[list[Step], dict[str, TrialOutput]]:
        steps, outputs = [], {}
        for dataset in self.recipe.datasets:
            status = output_status(dataset.ingest, dataset.samples, self.recipe.options)
            size: float | None = None
            if status.action == "keep":
                kept = outputs[dataset.name] = _whole(dataset.samples)
                if missing := kept.manifest.reasons.get("missing_media"):
                    self.remarks.append(
                        f"{dataset.name} has {missing:,} record(s) whose media was missing; "
                        "--retry-rejects --overwrite looks for it again."
                    )
            elif tried := self._try(dataset.ingest, dataset.name):
                outputs[dataset.name], size = tried, samples_bytes(tried)
                if _has_media(tried) or OutputFolder(dataset.encoded).holds_work():
                    outputs[dataset.name] = try_more(dataset.ingest, tried)
            steps.append(_step("ingest", dataset.name, dataset.samples, status, size))
        return steps, outputs

    def encodes(
        self, ingests: list[Step], samples: dict[str, TrialOutput]
    ) -> tuple[list[Step], dict[str, TrialOutput]]:
        stages = encode_stages(self.recipe, {name: made.folder for name, made in samples.items()})
        steps, outputs = [], {}
        for dataset, before in zip(self.recipe.datasets, ingests, strict=True):
            name, folder, stage = dataset.name, dataset.encoded, stages.get(dataset.name)
            if before.action != "keep" or stage is None:
                status = _following(folder, "its samples are made anew, and may differ")
            else:
                status = output_status(stage, folder, self.recipe.options)
            size: float | None = None
            if status.action in ("keep", "relabel"):
                outputs[name] = _whole(folder)
            elif stage and (tried := self._try(stage, name, samples[name].scale)):
                if limit := stage.settings.limit:
                    most = limit / (tried.manifest.counts.kept + tried.manifest.counts.rejected)
                    tried = replace(tried, scale=min(tried.scale, most))
                distinct = distinct_share(stage.survey().uses) if _has_media(samples[name]) else 1
                outputs[name], size = tried, encoded_bytes(tried, distinct)
            self._changing += [name] * (status.action != "keep")
            step = _step("encode", name, folder, status, size)
            if stage and step.action == "replace":
                step = self._with_reuse(step, stage, folder, samples[name])
            steps.append(step)
        return steps, outputs

    def _with_reuse(self, step: Step, stage: EncodeStage, folder: str, given: TrialOutput) -> Step:
        redone, decoded = stage.forecast(folder, cold=not self.recipe.options.reuse)
        every, scale = stage.plan().count, given.scale
        about = "about " * (scale > 1 or redone > FORESEEN)
        self.remarks.append(
            f"encode of {step.dataset} redoes {about}{round(redone * scale):,} of "
            f"{round(every * scale):,} samples, and decodes media for {round(decoded * scale):,}."
        )
        # The parts are written anew, whatever they take over.
        old = OutputFolder(folder).manifest()
        parts = (
            sum(part.size for part in old.parts) if old and old.requires.count(MEDIA_STORE) else 0
        )
        beside = parts + max((step.size or 0) - parts, 0) * (
            decoded / max(every, 1) if parts else 1
        )
        return replace(step, beside=round(beside))

    def precomputes(self, encodes: list[Step], encoded: dict[str, TrialOutput]) -> Iterator[Step]:
        """Current ones take their inputs' places in `encoded`. No weights are loaded."""
        stages = precompute_stages(
            self.recipe, {name: made.folder for name, made in encoded.items()}
        )
        for dataset, before in zip(self.recipe.datasets, encodes, strict=True):
            name, folder = dataset.name, dataset.precomputed
            if (stage := stages.get(name)) is None:
                continue
            status, size = _following(folder, "it follows from encode"), None
            if before.action == "keep":
                status = output_status(stage, folder, self.recipe.options)
            if status.action == "keep":
                encoded[name] = _whole(folder)
            else:
                outlook, each = stage.forecast()
                outlook = outlook.scaled((before.size or 0) / outlook.size(None))
                lines = outlook.lines(each, stage.settings.reference_logprobs)
                self.remarks.append(f"precompute of {name}: {'; '.join(lines)}.")
                self._changing += [name] * (name not in self._changing)
                size = outlook.size(each)
                self._growth[encoded[name].folder] = (size - outlook.heads) / max(outlook.media, 1)
            yield _step("precompute", name, folder, status, size)

    def pack(self, encoded: dict[str, TrialOutput]) -> Step:
        recipe = self.recipe
        mixture = [
            (dataset.input(output.folder), output.scale)
            for dataset in recipe.datasets
            if (output := encoded.get(dataset.name))
        ]
        whole = len(mixture) == len(recipe.datasets)
        # A benchmark may be a dataset that is still to encode. Nothing then asks for the status.
        settings = recipe.pack.without(["decontaminate"]) if self._changing else recipe.pack
        stage = PackStage([source for source, _ in mixture], settings) if whole else None
        if self._changing or stage is None:
            status = _following(recipe.shards, f"it follows from {', '.join(self._changing)}")
        else:
            status = output_status(stage, recipe.shards, recipe.options)
        self.remarks += warnings.overlong(mixture, recipe.pack, recipe.options)
        size = shards_bytes(mixture, recipe.pack, self._growth) if whole else None
        return _step("pack", "", recipe.shards, status, size)

    def _try(self, stage: Stage[Any, Any], name: str, scale: float = 1) -> TrialOutput | None:
        kind = stage.manifest_type.stage()
        try:
            tried = try_stage(stage, storage.join(self.scratch, name, kind), scale)
        except RunError as error:
            lines = [line for line in str(error).splitlines() if self.scratch not in line]
            self.remarks.append(f"In a trial of {kind} on {name}, " + "\n".join(lines))
            return None
        self.remarks += warnings.rejects(name, tried, self.recipe.options)
        return tried


def _has_media(samples: TrialOutput) -> bool:
    paths = (storage.join(samples.folder, part.name) for part in samples.manifest.parts)
    return any(counts.any() for path in paths for counts in read_media_counts(path).values())


def _whole(folder: str) -> TrialOutput:
    return TrialOutput(folder, read_any_manifest(folder), 1)


def _following(folder: str, why: str) -> Status:
    """Of a stage whose input does not exist yet."""
    if OutputFolder(folder).holds_work():
        return Status("replace", why)
    return Status("make", "it is not there yet")


def _step(stage: str, dataset: str, folder: str, status: Status, size: float | None) -> Step:
    held = OutputFolder(folder).size()
    if status.action == "keep" or status.action == "relabel":
        return Step(stage, dataset, "keep", status.why, held, held)
    after = None if size is None else round(size)
    return Step(stage, dataset, status.action, status.why, held, after)
