"""The commands as functions. Their keywords are the flags, and each returns a manifest."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

from mmprep.cli.console import make_progress
from mmprep.encode.settings import EncodeSettings
from mmprep.format.manifest import EncodeManifest, IngestManifest, PackManifest
from mmprep.ingest.inputs import Given
from mmprep.ingest.settings import IngestSettings
from mmprep.ingest.stage import IngestStage
from mmprep.jobs.options import RunOptions
from mmprep.jobs.progress import Progress
from mmprep.jobs.run import run_stage
from mmprep.keywords import (
    EncodeKeywords,
    IngestKeywords,
    PackKeywords,
    Path,
    PrecomputeKeywords,
    RunKeywords,
)
from mmprep.pack.mixture import Input
from mmprep.pack.settings import PackSettings
from mmprep.pack.stage import PackStage
from mmprep.precompute.settings import PrecomputeSettings
from mmprep.settings import Settings, refuse_unknown

if TYPE_CHECKING:
    from mmprep.recipe.dry_run import Forecast

__all__ = ["Input", "dry_run", "encode", "export", "ingest", "pack", "precompute", "run"]
S = TypeVar("S", bound=Settings)


def ingest(
    source: Given,
    output: Path,
    *,
    quiet: bool = False,
    **keywords: Unpack[IngestKeywords],
) -> IngestManifest:
    """Read files, a Hub dataset or any iterable of records into samples, and find their media."""
    settings, options = _split(IngestSettings, keywords)
    return run_stage(IngestStage(source, settings), os.fspath(output), options, _progress(quiet))


def encode(
    samples: Path, output: Path, *, quiet: bool = False, **keywords: Unpack[EncodeKeywords]
) -> EncodeManifest:
    """Tokenise, label and decode the output of `ingest` for one `model`."""
    from mmprep.encode.stage import EncodeStage

    settings, options = _split(EncodeSettings, keywords)
    stage = EncodeStage(os.fspath(samples), settings)
    return run_stage(stage, os.fspath(output), options, _progress(quiet))


def precompute(
    encoded: Path, output: Path, *, quiet: bool = False, **keywords: Unpack[PrecomputeKeywords]
) -> EncodeManifest:
    """Store a frozen model's `features` or `reference_logprobs` with the output of `encode`."""
    from mmprep.precompute.stage import PrecomputeStage

    settings, options = _split(PrecomputeSettings, keywords)
    stage = PrecomputeStage(os.fspath(encoded), settings)
    return run_stage(stage, os.fspath(output), options, _progress(quiet))


def pack(
    mixture: Path | Iterable[Path | Input] | Mapping[Any, float],
    output: Path,
    *,
    quiet: bool = False,
    **keywords: Unpack[PackKeywords],
) -> PackManifest:
    """Pack outputs of `encode` into rows of `seq_len` tokens. A mapping gives each its weight."""
    settings, options = _split(PackSettings, keywords)
    if isinstance(mixture, Mapping):
        inputs = [Input.open(os.fspath(folder), weight) for folder, weight in mixture.items()]
    else:
        listed = [mixture] if isinstance(mixture, str | os.PathLike) else mixture
        inputs = [
            entry if isinstance(entry, Input) else Input.parse(os.fspath(entry)) for entry in listed
        ]
    return run_stage(PackStage(inputs, settings), os.fspath(output), options, _progress(quiet))


def run(
    recipe: Path, *, quiet: bool = False, allow_code: bool = False, **keywords: Unpack[RunKeywords]
) -> PackManifest:
    """Run a recipe's stages, as far as they are not current."""
    from mmprep.recipe import load_recipe, run_recipe

    loaded = load_recipe(os.fspath(recipe), allow_code=allow_code, **keywords)
    return run_recipe(loaded, _progress(quiet))


def dry_run(
    recipe: Path, *, allow_code: bool = False, **keywords: Unpack[RunKeywords]
) -> "Forecast":
    """What `run` would do, why, and about how many bytes it needs. Print it, or read `steps`."""
    from mmprep.recipe import load_recipe
    from mmprep.recipe.dry_run import forecast

    return forecast(load_recipe(os.fspath(recipe), allow_code=allow_code, **keywords))


def export(
    folder: Path,
    output: Path,
    *,
    source: str | None = None,
    model: str | None = None,
    overwrite: bool = False,
) -> list[str]:
    """Save the processor that matches shards or an encoded folder. Gives any warnings."""
    from mmprep.export.command import export_processor

    return export_processor(folder, output, source=source, model=model, overwrite=overwrite)


def _split(kind: type[S], keywords: Mapping[str, object]) -> tuple[S, RunOptions]:
    refuse_unknown(keywords, [*kind.__struct_fields__, *RunOptions.__struct_fields__])
    values = {name: _plain(value) for name, value in keywords.items()}
    return kind.pick(values), RunOptions.pick(values)


def _plain(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _progress(quiet: bool) -> Progress:
    return Progress() if quiet else make_progress()
