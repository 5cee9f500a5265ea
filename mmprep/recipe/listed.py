"""The entries of other trainers' lists of datasets, as the settings of a recipe's datasets.

Each key of an entry becomes a setting or is refused, unless it is known to change nothing.
"""

import glob
import os.path
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from mmprep import storage
from mmprep.errors import BadSample, SettingsError
from mmprep.ingest.dialects.builder import SampleBuilder
from mmprep.ingest.dialects.context import ParseContext
from mmprep.ingest.inputs import hub
from mmprep.ingest.inputs.dataset_lists import DatasetList
from mmprep.ingest.inputs.indexes import base_of
from mmprep.ingest.settings import IngestSettings
from mmprep.sample import Sample
from mmprep.settings import suggest

E = TypeVar("E", bound=Struct)
_Positive = Annotated[int, Meta(ge=1)]


@dataclass
class ListedDataset:
    files: str
    weight: float = 1
    samples: int | None = None
    """How many to draw, in place of a weight."""
    ingest: dict[str, Any] = field(default_factory=dict)
    encode: dict[str, Any] = field(default_factory=dict)


def chosen(listed: DatasetList, patterns: Sequence[str]) -> list[str]:
    """InternVL trains on all that it lists. LLaMA-Factory lists all that it could train on."""
    names = list(listed.entries)
    if not patterns and listed.trainer == "LLaMA-Factory" and len(names) > 1:
        raise SettingsError(
            f"it lists {len(names)} datasets; name those to train on, as in "
            f"`subset: [{names[0]}]`, or all with `subset: '*'`"
        )
    wanted = []
    for pattern in (name.strip() for text in patterns for name in text.split(",")):
        if not (found := [name for name in names if name == pattern or fnmatchcase(name, pattern)]):
            raise SettingsError(f"'subset': it lists no {pattern!r}; {suggest(pattern, names)}")
        wanted += found
    return list(dict.fromkeys(wanted)) or names


def translate(
    listed: DatasetList, name: str, path: str, base: str, ignored: Collection[str]
) -> ListedDataset:
    """`path` is the list's, and `base` the recipe's folder."""
    entry = {key: value for key, value in listed.entries[name].items() if key not in ignored}
    if listed.trainer == "InternVL":
        return _internvl(_checked(entry, _InternVlEntry), os.path.dirname(path), base)
    return _factory(_checked(entry, _FactoryEntry), os.path.dirname(path))


def _checked(entry: dict[str, Any], kind: type[E]) -> E:
    for key in sorted(entry.keys() - set(kind.__struct_fields__)):
        raise SettingsError(
            f"its key {key!r} is unknown, and may change what is trained; remove it, or add "
            f"`ignore: {key}` to the recipe's dataset if it is harmless"
        )
    try:
        return msgspec.convert(entry, kind)
    except msgspec.ValidationError as error:
        raise SettingsError(f"{error}; correct it") from None


def _file(folder: str, name: str) -> str:
    """Neither trainer reads a name as a glob."""
    path = storage.absolute(storage.join(folder, name))
    return path if storage.exists(path) or storage.is_remote(path) else glob.escape(path)


class _InternVlEntry(Struct):
    annotation: str
    root: str | None = None
    repeat_time: Annotated[float, Meta(ge=0)] = 1
    max_dynamic_patch: _Positive | None = None
    data_augment: bool = False
    length: Any = None
    """InternVL does not read it either."""


def _internvl(entry: _InternVlEntry, folder: str, base: str) -> ListedDataset:
    def start(path: str) -> str | None:
        """Its paths start where its training ran, which is usually a folder above the list."""
        if os.path.isabs(path) or not path:
            return None
        return base if storage.exists(storage.join(base, path)) else base_of(path, folder)

    if entry.data_augment:
        raise SettingsError(
            "'data_augment' degrades its images anew in each epoch, which stored pixels cannot; "
            "add `ignore: data_augment` to the recipe's dataset to train on them as they are"
        )
    top = start(entry.annotation) or start(entry.root or "") or base
    dataset = ListedDataset(_file(top, entry.annotation))
    dataset.ingest["media_root"] = [storage.join(top, entry.root or "")]
    if 0 < entry.repeat_time < 1:  # InternVL takes the first lines, not a draw.
        dataset.ingest["fraction"] = f"0:{entry.repeat_time:.15f}".rstrip("0")
    elif entry.repeat_time % 1:
        raise SettingsError(
            f"'repeat_time' {entry.repeat_time} is no whole number, which InternVL refuses or "
            "rounds down; make it one, or add `ignore: repeat_time` and give a `weight`"
        )
    else:
        dataset.weight = entry.repeat_time
    if entry.max_dynamic_patch:  # The images of a sample share it.
        dataset.encode = dict.fromkeys(["max_tiles", "total_tiles"], entry.max_dynamic_patch)
    return dataset


class _FactoryTags(Struct, forbid_unknown_fields=True):
    role_tag: str = "from"
    content_tag: str = "value"
    user_tag: str | None = None
    assistant_tag: str | None = None
    observation_tag: str | None = None
    function_tag: str | None = None
    system_tag: str | None = None


class _FactoryEntry(Struct):
    hf_hub_url: str | None = None
    ms_hub_url: str | None = None
    om_hub_url: str | None = None
    script_url: str | None = None
    cloud_file_name: str | None = None
    file_name: str | None = None
    subset: str | None = None
    split: str = "train"
    folder: str | None = None
    num_samples: _Positive | None = None
    formatting: Literal["alpaca", "sharegpt", "openai"] = "alpaca"
    ranking: bool = False
    columns: dict[str, str | None] | None = None
    tags: _FactoryTags | None = None
    file_sha1: Any = None
    """Of older lists. LLaMA-Factory no longer reads it."""


def _factory(entry: _FactoryEntry, folder: str) -> ListedDataset:
    dataset = _located(entry, folder)
    dataset.samples = entry.num_samples
    if entry.formatting == "openai":
        raise SettingsError(
            "with 'formatting' openai, LLaMA-Factory writes \"detailed thinking off\" into system "
            "prompts; make it sharegpt, which reads the same records without that"
        )
    if entry.formatting == "sharegpt" and entry.tags:
        _require_known(entry.tags)
    dialect, columns = _columns(entry)
    dataset.ingest |= {"format": dialect, "column": columns}
    return dataset


def _located(entry: _FactoryEntry, folder: str) -> ListedDataset:
    if entry.hf_hub_url:
        if not hub.is_dataset(url := f"hf://datasets/{entry.hf_hub_url}"):
            raise SettingsError(f"'hf_hub_url' {entry.hf_hub_url} is not OWNER/NAME; complete it")
        if entry.subset and entry.folder:
            raise SettingsError("it has both 'subset' and 'folder'; keep one")
        subset = entry.subset or entry.folder
        return ListedDataset(url, ingest={"split": [entry.split], "subset": subset and [subset]})
    for key in ("ms_hub_url", "om_hub_url", "script_url"):
        if getattr(entry, key):
            raise SettingsError(
                f"{key!r} is not read; download the data, and give its 'file_name' instead"
            )
    if not (name := entry.cloud_file_name or entry.file_name):
        raise SettingsError("it has neither 'file_name' nor 'hf_hub_url'; add one")
    if entry.split != "train":
        raise SettingsError(
            f"'split' {entry.split} does not apply to a file; remove it. For a part of the file, "
            "add `ignore: split` and a `fraction` or a `limit` to the recipe's dataset"
        )
    return ListedDataset(_file(folder, name), ingest={"media_root": [folder]})


_SHARED = {name: name for name in ("system", "tools", "images", "videos", "audios")}
_PAIR = {"chosen": "chosen", "rejected": "rejected"}
_FIELDS = {
    "alpaca": {
        "prompt": "instruction",
        "query": "input",
        "response": "output",
        "history": "history",
    },
    "sharegpt": {"messages": "messages"},
}
"""By formatting, our field for each of its columns."""
_USUAL = {
    "prompt": "instruction",
    "query": "input",
    "response": "output",
    "messages": "conversations",
}


def _columns(entry: _FactoryEntry) -> tuple[str, list[str]]:
    """The dialect, and the rules of --column. A column that the entry does not name is not read."""
    given = _USUAL if entry.columns is None else {k: v for k, v in entry.columns.items() if v}
    known = {*_USUAL, *_SHARED, *_PAIR, "history", "kto_tag"}
    for name in sorted(given.keys() - known):
        raise SettingsError(f"'columns' has the unknown key {name!r}; {suggest(name, known)}")
    fields = _FIELDS[entry.formatting] | _SHARED | _PAIR
    if entry.ranking:
        dialect, given = "preference", _PAIR | given | {"response": ""}
    elif entry.formatting == "sharegpt":
        dialect, given = "messages", {"messages": _USUAL["messages"]} | given
    elif given.keys() & _FIELDS["alpaca"].keys() == {"prompt"}:  # For pretraining.
        dialect, fields = "text", {"prompt": "caption"}
        if given.keys() & {"images", "videos", "audios"}:
            dialect, fields = "caption", fields | _SHARED
    else:
        dialect = "alpaca"
    if not entry.ranking:
        given = given | dict.fromkeys(_PAIR, "")
    if "kto_tag" in given:
        fields["kto_tag"] = "kto_tag"
    unread = dict.fromkeys(["messages", "instruction", "input", "history", "file", "speech"], "")
    sources = unread | {ours: given.get(theirs, "") for theirs, ours in fields.items()}
    return dialect, [f"{ours}={source}" for ours, source in sources.items()]


def _require_known(tags: _FactoryTags) -> None:
    """Turns are read by our own names for their keys and roles, which must mean the same."""
    roles = {"user_tag": "user", "assistant_tag": "assistant", "system_tag": "system"}
    roles |= {"observation_tag": "tool", "function_tag": "assistant"}
    if _role_of({tags.role_tag: "user", tags.content_tag: "x"}) != ("user", False):
        raise SettingsError(
            f"turns with the keys {tags.role_tag!r} and {tags.content_tag!r} are not read; rename "
            "them to 'role' and 'content' in the data"
        )
    for key, role in roles.items():
        turn = {"role": (name := getattr(tags, key)), "content": '{"name": "f"}'}
        if name and _role_of(turn) != (role, key == "function_tag"):
            usual = "function_call" if key == "function_tag" else role
            raise SettingsError(
                f"{key!r} {name} is not read as that role; rename it to {usual} in the data"
            )


def _role_of(turn: dict[str, str]) -> tuple[str, bool] | None:
    """The role that `ingest` gives this turn, and whether it reads its text as a call."""
    opening = [{"role": role, "content": "x"} for role in ("user", "assistant", "user")]
    sample = Sample("", "", 0, [])
    try:
        SampleBuilder(IngestSettings()).read(
            {"messages": [*opening, turn]}, sample, ParseContext(), None
        )
    except BadSample:
        return None
    return sample.messages[-1].role, bool(sample.messages[-1].tool_calls)
