"""The one model and settings that a folder was encoded with, for exporting its processor."""

from collections.abc import Sequence
from typing import Any

from mmprep.errors import SettingsError
from mmprep.format.manifest import (
    EncodeManifest,
    PackManifest,
    Source,
    read_any_manifest,
    read_manifest,
)
from mmprep.format.model import ModelInfo
from mmprep.models.budgets import Budgets
from mmprep.models.settings import ModelSettings
from mmprep.settings import flag, suggest

_OUTSIDE_INFO = ("system", "system_mode", "tools", "image_as_video")
"""Those settings that shape a prompt, but neither `ModelInfo.template` nor its `processor`."""
_SHAPING = (
    *(*_OUTSIDE_INFO, "template", "template_arg", "media_position", "image_start_end"),
    *Budgets.__struct_fields__,
)


def encoded_with(folder: str, source: str | None) -> tuple[ModelInfo, ModelSettings]:
    manifest = read_any_manifest(folder)
    if not isinstance(manifest, EncodeManifest | PackManifest):
        raise SettingsError(f"{folder} is the output of ingest; give that of encode or pack")
    if manifest.model.generation:
        raise SettingsError(f"{folder} is for a video generator, which has no such processor")
    if isinstance(manifest, EncodeManifest):
        if source:
            raise SettingsError(f"--source does not apply to {folder}, which is no mixture")
        # The settings of a precomputed folder are not those that encoded it.
        given = manifest.model.settings or {} if manifest.is_precomputed() else manifest.settings
        found = {folder: (manifest.model, ModelSettings.pick(given))}
    else:
        chosen = _chosen(manifest.sources, source)
        found = {member.name or member.path: (member.model, _settings(member)) for member in chosen}
    (first, (info, settings)), *others = found.items()
    if settings.composed:
        raise SettingsError(
            f"{folder} is for a composed model, which no transformers processor reproduces; serve "
            "it with its trainer's code, and the values under `model` in manifest.json"
        )
    for name, (other, other_settings) in others:
        if _served(other, other_settings) != _served(info, settings):
            flags = [
                flag(n) for n in _SHAPING if getattr(other_settings, n) != getattr(settings, n)
            ]
            raise SettingsError(
                f"{first} and {name} were encoded with different "
                f"{', '.join(flags) or 'checkpoints'}, so no one processor matches both; "
                f"choose with --source, from {', '.join(found)}"
            )
    return info, settings


def _served(info: ModelInfo, settings: ModelSettings) -> list[Any]:
    return [info.template, info.processor, *(getattr(settings, name) for name in _OUTSIDE_INFO)]


def _chosen(sources: Sequence[Source], name: str | None) -> list[Source]:
    if name is None:
        return [source for source in sources if source.samples and not source.held_out] or list(
            sources
        )
    if not (named := [source for source in sources if name in (source.name, source.path)]):
        names = {source.name or source.path for source in sources}
        raise SettingsError(f"--source {name} is none of the mixture's; {suggest(name, names)}")
    return named


def _settings(source: Source) -> ModelSettings:
    if source.model.settings is not None:
        return ModelSettings.pick(source.model.settings)
    try:
        return ModelSettings.pick(read_manifest(source.path, EncodeManifest).settings)
    except SettingsError:
        raise SettingsError(
            f"these shards are too old to hold the settings of encode, and {source.path} is gone; "
            "give that encoded folder instead"
        ) from None
