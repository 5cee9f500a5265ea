"""Running a recipe's stages, as far as they are not current."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

from mmprep.encode.stage import EncodeStage, load_encoder
from mmprep.errors import SettingsError
from mmprep.format.manifest import EncodeManifest, PackManifest, read_any_manifest, read_manifest
from mmprep.jobs.folder import OutputFolder
from mmprep.jobs.options import RunOptions
from mmprep.jobs.progress import Progress
from mmprep.jobs.run import run_stage
from mmprep.jobs.stage import Stage
from mmprep.jobs.status import output_status
from mmprep.pack.mixture import require_compatible
from mmprep.pack.stage import PackStage
from mmprep.recipe.keys import Inheritance
from mmprep.recipe.load import Dataset, Recipe, within

if TYPE_CHECKING:
    from mmprep.precompute.stage import PrecomputeStage


def run_recipe(recipe: Recipe, progress: Progress | None = None) -> PackManifest:
    """Stages that are current are skipped, even with `overwrite`. Only the shards are replaced
    without it, since packing again loses no decoding."""
    datasets, options, progress = recipe.datasets, recipe.options, progress or Progress()
    # Quick work first, so that no wrong path or setting waits behind hours of encoding.
    _run_all({dataset.samples: dataset.ingest for dataset in datasets}, options, progress)
    stages = encode_stages(recipe, {dataset.name: dataset.samples for dataset in datasets})
    _run_all({dataset.encoded: stages[dataset.name] for dataset in datasets}, options, progress)
    frozen = precompute_stages(recipe, {dataset.name: dataset.encoded for dataset in datasets})
    _run_all(
        {d.precomputed: frozen[d.name] for d in datasets if d.name in frozen}, options, progress
    )

    folders = [d.precomputed if d.name in frozen else d.encoded for d in datasets]
    pack = PackStage(list(map(Dataset.input, datasets, folders)), recipe.pack)
    if (status := output_status(pack, recipe.shards, options)).action == "replace":
        progress.advise([f"packing again, since {status.why}"])
    replacing = options.replace(overwrite=True)
    shards = run_stage(pack, recipe.shards, replacing, progress, keep_current=True)
    progress.advise(list(_losses(recipe)))
    return shards


def encode_stages(recipe: Recipe, samples: Mapping[str, str]) -> dict[str, EncodeStage]:
    """Of the datasets for which `samples` has a folder. Equal settings share one loaded model."""
    stages, inheritance = {}, Inheritance(dataset.name for dataset in recipe.datasets)
    load, models = cache(load_encoder), []
    for dataset in (dataset for dataset in recipe.datasets if dataset.name in samples):
        name, settings, inherited = dataset.name, dataset.encode, dataset.inherited
        with within(f"dataset {name!r}"):
            settings = inheritance.applicable(name, settings, inherited, settings.inapplicable())
            settings = inheritance.applicable(
                name, settings, inherited, load(settings).inapplicable
            )
            stages[name] = EncodeStage(samples[name], settings, load(settings))
            models.append((name, stages[name].encoder.info))
    inheritance.require_used()
    if models:
        require_compatible(models)
    return stages


def precompute_stages(recipe: Recipe, encoded: Mapping[str, str]) -> dict[str, "PrecomputeStage"]:
    """Of the datasets for which `encoded` has a folder, and that have a use for one."""
    if not (asked := recipe.precompute).is_asked:
        return {}
    from mmprep.precompute.stage import PrecomputeStage

    judged = {
        name: read_manifest(path, EncodeManifest).is_judged() for name, path in encoded.items()
    }
    if (
        asked.reference_logprobs
        and len(judged) == len(recipe.datasets)
        and not any(judged.values())
    ):
        raise SettingsError(
            "no dataset has preference pairs or KTO answers; remove `reference_logprobs`"
        )
    stages = {}
    for name, folder in encoded.items():
        if (settings := asked if judged[name] else asked.without(["reference_logprobs"])).is_asked:
            with within(f"dataset {name!r}"):
                stages[name] = PrecomputeStage(folder, settings)
    return stages


def _losses(recipe: Recipe) -> Iterator[str]:
    """They are said again at the end, where the shards' own "0 rejected" would mislead."""
    missing = False
    for dataset in recipe.datasets:
        for manifest in map(read_any_manifest, (dataset.samples, dataset.encoded)):
            if (counts := manifest.counts).rejected:
                yield (
                    f"before this, {manifest.stage()} rejected {counts.rejected:,} of the "
                    f"{counts.read:,} records of {dataset.name} ({', '.join(manifest.reasons)})"
                )
            missing |= "missing_media" in manifest.reasons
    if missing:
        yield "once missing media is restored, run with --retry-rejects --overwrite"


def _run_all(
    stages: Mapping[str, Stage[Any, Any]], options: RunOptions, progress: Progress
) -> None:
    """By their output folders. If one may not be replaced, none is begun."""
    statuses = {folder: output_status(stage, folder, options) for folder, stage in stages.items()}
    stale = [
        f"  {folder}: {status.why}"
        for folder, status in statuses.items()
        if status.action == "replace"
    ]
    if stale and not options.overwrite:
        fix = "Add --overwrite to replace only what is out of date; --dry-run shows what that is"
        raise SettingsError("\n".join(["earlier work does not match the recipe", *stale, fix]))
    for folder, stage in stages.items():
        # `run_stage` would find the same, but only after planning and starting its workers.
        is_current = statuses[folder].action == "keep" and not OutputFolder(folder).is_untidy()
        if is_current and not options.strict:
            stage.prepare()  # The next stage may need media that has left the Hub's cache.
            progress.finished(folder, read_any_manifest(folder), None)
        else:
            run_stage(stage, folder, options, progress, keep_current=True)
