"""Which files of a Hugging Face dataset hold a subset and a split.

A repository follows the Hub's conventions, and a folder of `save_to_disk` lists its files. No
validation or test split is read unless it is asked for.
"""

import os.path
import posixpath
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import yaml

from mmprep import storage
from mmprep.errors import SettingsError
from mmprep.ingest.readers.base import value_or_error
from mmprep.ingest.readers.bounded_yaml import BoundedLoader
from mmprep.ingest.readers.containers import SUFFIXES, annotation_suffix
from mmprep.ingest.readers.json_files import parse_json
from mmprep.settings import suggest

SplitFiles = dict[str, list[str]]
"""The files of each split."""

_SHARD = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*")
_CONVERTED = re.compile(r"([^/]+)/\d{4}\.parquet")
_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
_IN_FOLDER = r"(^|[-._ \d/])({})([-._ \d][^/]*)?/"
_IN_NAME = r"(^|[-._ \d/])({})[-._ \d][^/]*$"
# The Hub's conversion of a large dataset is `partial`, and holds only its start.
_NO_DEFAULT = re.compile(rf"(?i)(?<![a-z])({_WORDS['validation']}|{_WORDS['test']}|partial)")


def choose_splits(splits: Collection[str], wanted: Sequence[str], name: str) -> list[str]:
    for split in wanted:
        if split not in splits:
            raise SettingsError(f"--split: {name} has no split {split!r}; {suggest(split, splits)}")
    if wanted or "train" in splits:
        return list(dict.fromkeys(wanted)) or ["train"]
    if len(splits) > 1 or any(map(_NO_DEFAULT.search, splits)):
        raise SettingsError(
            f"{name} has no split 'train', only {', '.join(splits)}; name one with --split"
        )
    return list(splits)


def splits_by_names(files: Sequence[str]) -> SplitFiles:
    """The splits that shard names show, or else folders, or else file names. May be empty."""
    splits: SplitFiles = {}
    numbered = _CONVERTED if all(map(_CONVERTED.fullmatch, files)) else _SHARD
    for shard in filter(None, map(numbered.fullmatch, files)):
        splits.setdefault(shard[1], []).append(shard[0])
    if splits:
        return splits
    in_folders = any(_named(file, _IN_FOLDER) for file in files)
    mixed = set()
    for file in files:
        named = _named(file, _IN_NAME)
        if in_folders:  # As in train_test/test.csv, a name may choose among its folder's.
            folder = _named(file, _IN_FOLDER)
            named = [split for split in folder if split in named] or folder
        mixed.update([file] if len(named) > 1 else [])
        for split in named:
            splits.setdefault(split, []).append(file)
    # `datasets` would add train_val.csv to both train.csv and val.csv.
    return {
        split: [f for f in members if f not in mixed] or members
        for split, members in splits.items()
    }


def split_of_folder(folder: str) -> str:
    return next(iter(_named(folder + "/", _IN_FOLDER)), "train")


def held_out_among(paths: Sequence[str]) -> list[str]:
    """The paths named as validation or test data, unless all of them are."""
    shared = os.path.commonprefix(list(paths))  # noqa: RUF071  `commonpath` takes no URLs.
    top = shared.rfind("/") + 1
    splits = splits_by_names([path[top:] for path in paths])
    held = {file for split, files in splits.items() if _NO_DEFAULT.search(split) for file in files}
    return [path for path in paths if path[top:] in held] if len(held) < len(paths) else []


def _named(file: str, place: str) -> list[str]:
    return [split for split, words in _WORDS.items() if re.search(place.format(words), file)]


CARD = "README.md"
HOLD_MEDIA = ("parquet", "arrow", "tar", "tgz")

_NO_DATA = re.compile(
    r"(?i)(.*/)?((dataset_(infos?|dict)|state|config)\.json|cache-\w+\.arrow|(\.|__[^/]*/).*)"
)
_INNER_STARS = re.compile(r"(?<=[^/])\*{2,}|\*{2,}(?=[^/])")
_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_SCRIPT = "its script is never run, so try the Hub's copy: --revision refs/convert/parquet"


def data_files(
    name: str,
    files: Sequence[str],
    configs: Mapping[str, Mapping[str, Any]],
    subsets: Sequence[str],
    splits: Sequence[str],
) -> tuple[list[str], list[str]]:
    """Of all the dataset's files, those to read, and those that one might expect to be read."""
    readable = [f for f in sorted(files) if annotation_suffix(f) in SUFFIXES]
    readable = [file for file in readable if not _NO_DATA.fullmatch(file)]
    if not configs:  # Then a subset is a folder.
        folders = sorted({file.partition("/")[0] for file in readable if "/" in file and subsets})
        configs = {"default": {}} | {
            folder: {"data_dir": folder, "split": split_of_folder(folder)} for folder in folders
        }
    chosen, unread, met, refusal = list[str](), list[str](), set[str](), None
    for subset in _choose_subsets(configs, subsets, name):
        where = name if subset == "default" else f"the subset {subset!r} of {name}"
        found = _splits(readable, configs[subset], unread)
        try:
            names = choose_splits(found, splits, where)
        except SettingsError as error:
            if subset in subsets or not subsets:
                raise
            # Not every subset that a pattern matches need have the split.
            names, refusal = [split for split in splits if split in found], refusal or error
            unread += [] if names else [file for members in found.values() for file in members]
        met.update(names)
        for split in names:
            if not found[split]:
                script = any(file.endswith(".py") for file in files)
                raise SettingsError(
                    f"{where} has no file of annotations for the split {split!r}; "
                    + (_SCRIPT if script else "download it, and name its annotations")
                )
            chosen += _one_type(found[split])
            unread += found[split]
    if refusal and not (met and met.issuperset(splits)):
        raise refusal
    return list(dict.fromkeys(chosen)), sorted(set(unread) - set(chosen))


def configs_in(card: bytes, name: str) -> dict[str, dict[str, Any]]:
    """The subsets that a dataset's card declares."""
    header = re.match(r"\s*---\s*\n(.*?)\n---", card.decode("utf-8-sig", "replace"), re.DOTALL)
    try:
        values = yaml.load(header[1], BoundedLoader) if header else None
    except (yaml.YAMLError, ValueError) as error:
        raise SettingsError(
            f"the {CARD} of {name} is not valid YAML ({error!s:.200}); name the data files"
        ) from None
    listed = values.get("configs") if isinstance(values, dict) else None
    configs = (
        [config for config in listed if isinstance(config, dict)]
        if isinstance(listed, list)
        else []
    )
    return {str(config.get("config_name", "default")): config for config in configs}


def _choose_subsets(
    configs: Mapping[str, Mapping[str, Any]], wanted: Sequence[str], name: str
) -> list[str]:
    chosen = []
    for pattern in wanted:
        if not (
            found := [
                subset for subset in configs if subset == pattern or fnmatchcase(subset, pattern)
            ]
        ):
            raise SettingsError(
                f"--subset: {name} has no subset {pattern!r}; {suggest(pattern, configs)}"
            )
        chosen += found
    defaults = [
        subset for subset in configs if subset == "default" or configs[subset].get("default")
    ]
    if not (chosen or defaults or len(configs) == 1):
        raise SettingsError(f"{name} has the subsets {', '.join(configs)}; name one with --subset")
    return chosen or defaults[:1] or list(configs)


def _splits(files: Sequence[str], config: Mapping[str, Any], unread: list[str]) -> SplitFiles:
    """`unread` gains the files that are in no split, and the card's patterns that match none."""
    folder = posixpath.normpath(str(config.get("data_dir") or ".")) + "/"
    folder = "" if folder == "./" else folder
    inside = [file[len(folder) :] for file in files if file.startswith(folder)]
    splits: SplitFiles = {}
    for entry in _listed(config.get("data_files") or []):
        split, paths = "train", entry
        if isinstance(entry, dict):
            split, paths = str(entry.get("split")), entry.get("path")
        for path in map(str, _listed(paths)):
            # Brackets may also be part of a name, as in `set [v1.0]/*.csv`.
            matched = _matching(path, inside) or _matching(path.replace("[", "[[]"), inside)
            splits.setdefault(split, []).extend(matched)
            unread += [] if matched else [folder + path]
    if not splits:
        splits = splits_by_names(inside) or {str(config.get("split", "train")): inside}
        unread += (folder + file for file in set(inside).difference(*splits.values()))
    return {split: [folder + file for file in members] for split, members in splits.items()}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _matching(pattern: str, files: Sequence[str]) -> list[str]:
    """The files that a card's glob matches.

    >>> files = ["a/x-1.csv", "a/b/x-1.csv", "a/x"]
    >>> _matching("./a/**/*-[0-9].*", files), _matching("a/**.csv", files)
    (['a/x-1.csv', 'a/b/x-1.csv'], ['a/x-1.csv', 'a/b/x-1.csv'])
    """
    from fsspec.utils import glob_translate

    # fsspec refuses `**` beside other characters, as in `**.csv`, so a NUL stands in for that.
    regex = glob_translate(_INNER_STARS.sub("\0", posixpath.normpath(pattern)))
    regex = regex.replace("\0/", "(.*/)?").replace("\0", ".*")
    return list(filter(re.compile(regex).match, files))


def _one_type(files: list[str]) -> list[str]:
    """The files of the commonest type, since the others are copies or notes.

    In a folder of loose media, only the `metadata` files count.
    """
    described = [file for file in files if posixpath.basename(file) in _METADATA]
    if not any(annotation_suffix(file) in HOLD_MEDIA for file in set(files) - set(described)):
        files = described or files
    types = {file: re.sub(r"^(nd)?jsonl?$", "json", annotation_suffix(file)) for file in files}
    counts = Counter(types.values())
    best = max(counts, key=lambda suffix: (suffix != "txt", counts[suffix], suffix == "parquet"))
    by_stem: dict[str, str] = {}
    for file in (file for file in files if types[file] == best):
        by_stem.setdefault(re.sub(r"\.\w+(\.gz|\.zstd?)?$", "", file), file)
    return list(by_stem.values())


_DICT, _STATE, _INFO = "dataset_dict.json", "state.json", "dataset_info.json"


def is_saved(names: Collection[str]) -> bool:
    """Whether a folder with these files was written by `save_to_disk`."""
    return _DICT in names or (_STATE in names and _INFO in names)


def saved_files(folder: str, splits: Sequence[str]) -> tuple[list[str], list[str]]:
    """The Arrow files to read, and those of the other splits. Caches of `map` are neither."""
    if not storage.exists(storage.join(folder, _DICT)):
        if splits:
            choose_splits([_json(folder, _STATE).get("_split") or "train"], splits, folder)
        return _files(folder), []
    names = [str(name) for name in _list(folder, _DICT, "splits")]
    chosen = choose_splits(names, splits, folder)
    others = [storage.join(folder, name) for name in names if name not in chosen]
    return [file for name in chosen for file in _files(storage.join(folder, name))], others


def _files(folder: str) -> list[str]:
    entries = _list(folder, _STATE, "_data_files")
    names = [entry.get("filename") if isinstance(entry, dict) else entry for entry in entries]
    for name in names:
        if "/" in str(name) or storage.file_size(storage.join(folder, str(name))) is None:
            raise SettingsError(f"{folder} lacks {name}, which its {_STATE} lists; restore it")
    return [storage.join(folder, str(name)) for name in names]


def _json(folder: str, name: str) -> dict[str, Any]:
    path = storage.join(folder, name)
    value = value_or_error(parse_json, storage.read(path)) if storage.file_size(path) else None
    return value if isinstance(value, dict) else {}


def _list(folder: str, name: str, key: str) -> list[Any]:
    if not isinstance(value := _json(folder, name).get(key), list):
        raise SettingsError(f"{storage.join(folder, name)} is missing or damaged; save it again")
    return value
