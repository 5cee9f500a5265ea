"""From a recipe's file to each stage's settings."""

import glob
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from msgspec.structs import asdict

from mmprep import storage
from mmprep.encode.settings import EncodeSettings
from mmprep.errors import SettingsError
from mmprep.ingest.fields import parse_names
from mmprep.ingest.inputs import inapplicable_to
from mmprep.ingest.inputs.dataset_lists import dataset_list
from mmprep.ingest.readers.stream import FileStream
from mmprep.ingest.settings import IngestSettings
from mmprep.ingest.stage import IngestStage
from mmprep.ingest.values import suffix_of
from mmprep.jobs.options import RunOptions
from mmprep.pack.curate.leaks import open_benchmarks
from mmprep.pack.mixture import NAME, Input, split_name
from mmprep.pack.settings import PackSettings
from mmprep.precompute.settings import PrecomputeSettings
from mmprep.recipe import listed
from mmprep.recipe.keys import (
    PER_DATASET,
    TOP_LEVEL,
    DatasetSettings,
    Inheritance,
    RecipeSettings,
    Values,
    assign,
)
from mmprep.recipe.listed import ListedDataset
from mmprep.recipe.yaml_file import parse
from mmprep.settings import Settings, refuse_unknown

S = TypeVar("S", bound=Settings)


@dataclass(frozen=True)
class Dataset:
    name: str
    share: DatasetSettings
    ingest: IngestStage
    encode: EncodeSettings
    inherited: frozenset[str]
    """Those of `encode`'s settings that come from the top level."""
    samples: str
    encoded: str

    @property
    def precomputed(self) -> str:
        return storage.join(self.encoded.rpartition("/")[0], "precomputed")

    def input(self, encoded: str) -> Input:
        fields = {name: value for name, value in asdict(self.share).items() if name != "files"}
        return Input.open(encoded, name=self.name, **fields)


@dataclass(frozen=True)
class Recipe:
    output: str
    datasets: list[Dataset]
    pack: PackSettings
    options: RunOptions
    precompute: PrecomputeSettings = field(default_factory=PrecomputeSettings)

    @property
    def shards(self) -> str:
        return storage.join(self.output, "shards")


@dataclass(frozen=True)
class _Entry:
    name: str
    values: Values
    samples: int | None = None
    """How many of its records to draw. That becomes a weight, once they are counted."""


def load_recipe(path: str, *, allow_code: bool = False, **options: object) -> Recipe:
    """Paths in a recipe are relative to its own folder. `options` override its `RunOptions`.

    Only the caller can `allow_code`, never the recipe.
    """
    if storage.file_size(path) is None:
        raise SettingsError(f"{path} is not a file; name a recipe")
    refuse_unknown(options, RunOptions.__struct_fields__)
    base = os.path.dirname(storage.absolute(path))
    with within(path):
        top = assign(parse(storage.read(path)), TOP_LEVEL)
        whole, pack = _pick(RecipeSettings, top), _pick(PackSettings, top)
        output, datasets = _beside(base, whole.output), []
        running = _pick(RunOptions, top).replace(**options)
        entries = [
            entry
            for name, mapping in whole.datasets.items()
            for entry in _entries(name, mapping, top, base)
        ]
        names = [entry.name for entry in entries]
        if not names:
            raise SettingsError("every listed dataset has 'repeat_time' 0; add one to train on")
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise SettingsError(f"two datasets are named {twice!r}; rename one")
        inheritance = Inheritance(names)
        for entry in entries:
            with within(f"dataset {entry.name!r}"):
                code = _pick(IngestSettings, top, entry.values).transform
                if code and not allow_code:
                    raise SettingsError(
                        f"'transform' would run the code in {code}; read it, and if you trust it, "
                        "add --allow-code to the command"
                    )
                datasets.append(_dataset(entry, top, base, output, inheritance))
        inheritance.require_used()
        if all(dataset.share.held_out for dataset in datasets):
            raise SettingsError("every dataset is held out; add one to train on")
        # One vocabulary serves the mixture, so a token that one dataset adds is added for all.
        tokens = list(
            dict.fromkeys(token for dataset in datasets for token in dataset.encode.add_token)
        )
        datasets = [
            replace(dataset, encode=dataset.encode.replace(add_token=tokens))
            for dataset in datasets
        ]
        lists = [_id_file(base, file, names) for file in pack.exclude_ids]
        frozen = _precompute(_pick(PrecomputeSettings, top), top, base)
        benchmarks = [_benchmark(base, text, datasets) for text in pack.decontaminate]
        pack = pack.replace(exclude_ids=lists, decontaminate=benchmarks)
        return Recipe(output, datasets, pack, running, frozen)


def _benchmark(base: str, text: str, datasets: list[Dataset]) -> str:
    """From a dataset's name, or [NAME=]DIR. A folder is opened now: `pack` may be hours away."""
    if dataset := next((dataset for dataset in datasets if dataset.name == text), None):
        if dataset.share.weight and not dataset.share.held_out:
            raise SettingsError(
                f"'decontaminate' names {text!r}, which is trained on; give it `weight: 0` or "
                "`held_out: true`"
            )
        return f"{text}={dataset.encoded}"
    name, path = split_name(text)
    open_benchmarks([found := f"{name}=" * bool(name) + _beside(base, path)])
    return found


def _precompute(settings: PrecomputeSettings, top: Values, base: str) -> PrecomputeSettings:
    if settings.model == top[EncodeSettings].get("model"):
        settings = settings.without(["model"])  # Each dataset's own is its default.
    if not settings.is_asked:
        lacking = "a recipe without `features` or `reference_logprobs`"
        settings.refuse(dict.fromkeys(("model", "device", "dtype"), lacking))
    is_local = settings.model and storage.is_folder(_beside(base, settings.model))
    return settings.replace(model=_beside(base, settings.model)) if is_local else settings


@contextmanager
def within(where: str) -> Iterator[None]:
    try:
        yield
    except SettingsError as error:
        raise SettingsError(f"{where}: {error}") from None


def _pick(kind: type[S], *layers: Values) -> S:
    values = {name: value for layer in layers for name, value in layer.get(kind, {}).items()}
    return kind.pick({name: value for name, value in values.items() if value is not None})


def _beside(base: str, path: str) -> str:
    return storage.absolute(storage.join(base, os.path.expanduser(path)))


def _pattern(base: str, file: str) -> str:
    """A `[` in the name of the recipe's folder is no part of a glob."""
    path = _beside(base, file)
    return (
        path
        if storage.is_remote(path) or os.path.exists(path)
        else _beside(glob.escape(base), file)
    )


def _resolved(settings: EncodeSettings, base: str) -> EncodeSettings:
    """`encode` would go on to look in the working directory for what is not under `base`."""
    settings = settings.resolved(base)
    for key, value in asdict(settings.resolved(os.getcwd())).items():
        if value != (given := getattr(settings, key)):
            raise SettingsError(
                f"{key!r} {given} is in the working directory, but paths start at {base}; "
                "give the full path, or run from another folder"
            )
    return settings


def _id_file(base: str, text: str, names: Collection[str] = ()) -> str:
    """From FILE or NAME=FILE. It is looked for now, since `pack` may be hours away."""
    name, rest = split_name(text)
    prefix, path = (f"{name}=", _beside(base, rest)) if name in names else ("", _beside(base, text))
    if storage.file_size(path) is None:
        raise SettingsError(f"'exclude_ids' {path} is not a file; give one with an id on each line")
    return prefix + path


def _entries(name: str, mapping: dict[str, Any], top: Values, base: str) -> Iterator[_Entry]:
    """The dataset itself, or if its file is another trainer's list, each that it chooses there."""
    with within(f"dataset {name!r}"):
        given = assign({"files": mapping.get("files")}, PER_DATASET)[DatasetSettings]["files"]
        alone = isinstance(given, list | tuple) and len(given) == 1 and isinstance(given[0], str)
        path = _beside(base, given[0]) if alone and suffix_of(given[0]) == "json" else ""
        is_file = path and not storage.in_zip(path) and storage.file_size(path)
        if not (found := is_file and dataset_list(FileStream.of(path).as_text(None))):
            yield _Entry(name, assign(mapping, PER_DATASET))
            return
        # `ignore` may name keys of the list's entries, as well as keys of their records.
        values = assign(mapping, PER_DATASET)
        said = values if "ignore" in values[IngestSettings] else top
        ignored = list(parse_names(_pick(IngestSettings, said).ignore).values())
        rest = [key for key in ignored if all(key not in e for e in found.entries.values())]
        if ignored and not rest and said is values:
            del values[IngestSettings]["ignore"]
        elif rest != ignored:
            values[IngestSettings]["ignore"] = rest
        with within(path):
            for key in listed.chosen(found, _pick(IngestSettings, values).subset):
                with within(repr(key)):
                    dataset = listed.translate(found, key, path, base, ignored)
                    if dataset.weight:
                        folder = re.sub(r"[^\w.-]+", "_", f"{name}.{key}")
                        own = _merged(dataset, values, top, found.trainer == "InternVL")
                        yield _Entry(folder, own, dataset.samples)


def _merged(dataset: ListedDataset, values: Values, top: Values, own_root: bool) -> Values:
    """The keys beside the list win over an entry's. Weights multiply, and `column` adds up."""
    if (dataset.weight != 1 or dataset.samples) and top[PackSettings].get("token_budget"):
        raise SettingsError(
            "it says how often its samples are used, but with 'token_budget' each dataset has a "
            "share; remove that, or add `ignore: [repeat_time, num_samples]` to the dataset"
        )
    share, given = _pick(DatasetSettings, values), _pick(IngestSettings, values)
    ingest = dataset.ingest | {k: v for k, v in values[IngestSettings].items() if k != "subset"}
    if "column" in dataset.ingest:
        ingest["column"] = [*dataset.ingest["column"], *given.column]
    if not own_root and "media_root" in top[IngestSettings].keys() - values[IngestSettings].keys():
        ingest.pop("media_root", None)
    weight = share.weight * dataset.weight
    return {
        DatasetSettings: values[DatasetSettings] | {"files": [dataset.files], "weight": weight},
        IngestSettings: ingest,
        EncodeSettings: dataset.encode | values[EncodeSettings],
    }


def _dataset(
    entry: _Entry, top: Values, base: str, output: str, inheritance: Inheritance
) -> Dataset:
    name, values = entry.name, entry.values
    if not re.fullmatch(NAME, name):
        raise SettingsError("its name becomes a folder; use letters, digits, '.', '-' and '_'")
    share = _pick(DatasetSettings, values)
    # To `pack`, None would mean the recipe's, where `null` asks for the default.
    declined = {key for key, value in values[DatasetSettings].items() if value is None}
    if "validation" in declined:
        share = share.replace(validation=0)
    if "validation_by" in declined and top[PackSettings].get("validation_by"):
        raise SettingsError(
            "'validation_by' cannot be unset for one dataset; move it from the top level to the "
            "datasets that have that field"
        )
    ingest, encode = _pick(IngestSettings, top, values), _pick(EncodeSettings, top, values)
    ingest = ingest.replace(media_root=[_beside(base, root) for root in ingest.media_root])
    files = [_pattern(base, file) for file in share.files]

    def inherited(kind: type[Settings]) -> frozenset[str]:
        return frozenset(top[kind].keys() - values[kind].keys())

    ingest = inheritance.applicable(name, ingest, inherited(IngestSettings), inapplicable_to(files))
    stage = IngestStage(files, ingest, base)
    if entry.samples:
        share = share.replace(weight=share.weight * entry.samples / max(1, stage.plan().count))
    return Dataset(
        name,
        share.replace(exclude_ids=[_id_file(base, file) for file in share.exclude_ids]),
        stage,
        _resolved(encode, base),
        inherited(EncodeSettings),
        *(storage.join(output, "datasets", name, stage) for stage in ("samples", "encoded")),
    )
