"""Prints what programs may rely on: imports with their arguments, flags and recipe keys.

`tests/fixtures/surface` holds this for each release, and no later one may offer less.
"""

import dataclasses
import inspect
import json
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import typer

IMPORTS = {
    # The manual and the examples.
    "mmprep": "Collator PackedDataset PackedTrainer SplitModel batch_loss prompt_batches",
    "mmprep.api": "Input dry_run encode export ingest pack run",
    "mmprep.errors": "BadSample RunError SettingsError",
    "mmprep.format.manifest": "Counts EncodeManifest IngestManifest PackManifest Source",
    "mmprep.recipe": "load_recipe run_recipe",
    # What those return, and where an editor finds them.
    "mmprep.recipe.forecast": "Forecast Step",
    "mmprep.stream.exchange": "Route",
    "mmprep.stream.hf_trainer": "PackedTrainer",
    "mmprep.stream.prompts": "Prompts",
    "mmprep.stream.split_model": "SplitModel",
    # What a family of another package is made of.
    "mmprep.chat.segments": "Placeholder",
    "mmprep.format.compact": "Centre Resize",
    "mmprep.format.layouts": "MelWindows Normalisation Patches Tiles Tower",
    "mmprep.media.audio": "read_audio",
    "mmprep.media.geometry": "closest_grid long_edge_size patch_aligned_size short_edge_size",
    "mmprep.media.image": "read_image read_turned",
    "mmprep.media.orientation": "Orientation",
    "mmprep.media.resize": "centred resize size_of",
    "mmprep.media.sampling": "FrameRule",
    "mmprep.media.source": "name_of open_source",
    "mmprep.media.steps": "canvas canvases",
    "mmprep.media.timeline": "Timeline",
    "mmprep.media.video": "read_frames",
    "mmprep.models.budgets": "Budgets",
    "mmprep.models.model": "Checkpoint Context EncodedMedia Family MediaPart",
    "mmprep.models.parts.cuts": "AnyResolution Cut Dynamic LongEdge MultiScale Plan",
    "mmprep.models.parts.frames": "Frames",
    "mmprep.models.parts.markup": "Markup",
    "mmprep.models.parts.patches": "PatchedImage PatchedVideo TimestampedVideo",
    "mmprep.models.parts.squares": "Square",
    "mmprep.models.parts.tiles": "TiledImage TiledVideo tiles_for",
    "mmprep.models.parts.windows": "WindowedAudio",
    "mmprep.models.processors": "normalisation patches resampling square windows",
    "mmprep.sample": "Audio Box Image Media Points Video",
}


def _parameters(name: str, function: Any) -> Iterator[str]:
    """A line for each way in which a call may give or leave out an argument."""
    required = []
    for place, (key, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{name} takes {parameter.kind.description}"
            continue
        yield f"{name} takes {key}"
        if parameter.kind != parameter.KEYWORD_ONLY:
            yield f"{name} takes {key} at {place}"
        if parameter.default is parameter.empty:
            required.append(key)
        elif isinstance(parameter.default, str | int | float | None):
            yield f"{name} has {key}={parameter.default!r}"
    yield f"{name} needs only ({', '.join(sorted(required))})"


def _members(name: str, kind: type) -> Iterator[str]:
    ours = [base for base in kind.__mro__ if base.__module__.startswith("mmprep")]
    fields = getattr(kind, "__struct_fields__", ())
    if dataclasses.is_dataclass(kind):
        fields = [field.name for field in dataclasses.fields(kind)]
    for member in {*fields, *(member for base in ours for member in vars(base))}:
        if member[0] != "_" or member == "__call__":
            yield f"{name}.{member}"
            if inspect.isfunction(value := getattr(kind, member, None)) or inspect.ismethod(value):
                yield from _parameters(f"{name}.{member}", value)


def _python() -> Iterator[str]:
    for module, names in IMPORTS.items():
        for short in names.split():
            value, name = getattr(import_module(module), short), f"{module}.{short}"
            yield name
            is_class = isinstance(value, type)
            if not (is_class and issubclass(value, Exception)):
                yield from _parameters(name, value)
            if is_class:
                yield from _members(name, value)
    for kind in ("Run", "Ingest", "Encode", "Pack"):
        keywords = getattr(import_module("mmprep.keywords"), f"{kind}Keywords")
        yield from (f"{kind.lower()} takes the keyword {key}" for key in keywords.__annotations__)


def _commands() -> Iterator[str]:
    group: Any = typer.main.get_command(import_module("mmprep.cli.app").app)
    for name, command in group.commands.items():
        for parameter in command.params:
            yield from (
                f"mmprep {name} {flag}" for flag in parameter.opts + parameter.secondary_opts
            )


def _recipes() -> Iterator[str]:
    schema = import_module("mmprep.recipe.schema").recipe_schema()
    dataset = schema["definitions"]["datasets"]["additionalProperties"]
    yield from (f"a recipe takes {key}" for key in schema["properties"])
    yield from (f"a dataset takes {key}" for key in dataset["properties"])
    for key, definition in schema["definitions"].items():
        for form in definition.get("anyOf", ()):
            yield from (f"{key} may be {choice}" for choice in form.get("enum", ()))
        if "default" in definition:
            yield f"{key} is by default {json.dumps(definition['default'])}"


def surface() -> set[str]:
    return {*_python(), *_commands(), *_recipes()}


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
