"""Opening a stage's folder, or the stages within a recipe's."""

from dataclasses import dataclass, field

from mmprep import storage
from mmprep.errors import SettingsError
from mmprep.format.manifest import (
    MANIFEST,
    Manifest,
    NotFinished,
    PackManifest,
    read_any_manifest,
    require_consistent,
)

_ASIDE = " (not in the shards)"


@dataclass(frozen=True)
class StageOutput:
    folder: str
    manifest: Manifest | None
    """Of a recipe, these are its shards, which may be unfinished."""
    stages: dict[str, tuple[str, Manifest | None]] = field(default_factory=dict)
    """Of a recipe, each stage's folder and manifest, by its path within the output."""

    def __post_init__(self) -> None:
        if self.manifest:
            require_consistent(self.folder, self.manifest)

    @property
    def rejected_earlier(self) -> int:
        return sum(
            manifest.counts.rejected
            for name, (folder, manifest) in self.stages.items()
            if manifest and folder != self.folder and not name.endswith(_ASIDE)
        )

    def finished(self) -> Manifest:
        if self.manifest is None:
            others = [folder for folder, manifest in self.stages.values() if manifest]
            advice = f", or inspect an earlier stage, such as {others[-1]}" if others else ""
            raise SettingsError(f"{self.folder} is unfinished; run the recipe again{advice}")
        return self.manifest


def open_output(folder: str) -> StageOutput:
    datasets = storage.join(folder, "datasets")
    is_stage = storage.exists(storage.join(folder, MANIFEST))
    names = [
        name
        for name in ([] if is_stage else storage.names_in(datasets))
        if storage.is_folder(storage.join(datasets, name, "samples"))
    ]
    if not names:
        return StageOutput(folder, read_any_manifest(folder))
    shards = storage.join(folder, "shards")
    packed, stages = _manifest(shards), {}
    # A dataset's folders outlive its entry in the recipe.
    mixed = [source.name for source in packed.sources] if isinstance(packed, PackManifest) else []
    for name in names:
        aside = _ASIDE if name not in mixed and set(mixed) & set(names) else ""
        frozen = storage.is_folder(storage.join(datasets, name, "precomputed"))
        for stage in ("samples", "encoded", *["precomputed"] * frozen):
            path = storage.join(datasets, name, stage)
            stages[f"datasets/{name}/{stage}{aside}"] = path, _manifest(path)
    return StageOutput(shards, packed, {**stages, "shards": (shards, packed)})


def _manifest(folder: str) -> Manifest | None:
    try:
        return read_any_manifest(folder) if storage.is_folder(folder) else None
    except NotFinished:
        return None
