"""The fields that dialects read, their keys in published datasets, and looking up dotted names."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from mmprep.errors import SettingsError
from mmprep.ingest.values import is_missing, structured
from mmprep.settings import suggest

TAR_KEY = "__key__"

_OTHER_KEYS = {
    "id": (TAR_KEY,),
    "messages": ("conversations", "conversation"),
    "system": ("system_prompt", "system_message", "system_instruction", "systeminstruction"),
    "tools": ("functions", "toolconfig"),
    "instruction": ("prompt", "question", "query", "user"),
    "input": (),
    "output": ("response", "answer", "completion", "assistant"),
    "history": (),
    "chosen": ("chosen_response", "chosen_messages", "preferred_output"),
    "rejected": ("non_preferred_output",),
    "rejected_response": (),
    "rejected_messages": (),
    "rejected_images": (),
    "rejected_videos": (),
    "rejected_audios": (),
    "caption": ("captions", "cap", "text", "txt", "transcript", "transcription", "sentence"),
    "image": (
        "rawbytes",
        "image_base64",
        "img",
        "image_path",
        "image_file",
        "image_url",
        "jpg",
        "png",
        "webp",
        "imgname",
    ),
    "images": ("image_paths",),
    "video": ("video_path", "video_file", "video_url", "mp4"),
    "videos": ("video_paths",),
    "audio": (
        "sound",
        "audio_path",
        "audio_file",
        "audio_filepath",
        "audio_url",
        "wav",
        "flac",
        "mp3",
    ),
    "audios": ("sounds", "audio_paths"),
    "speech": (),
    "tensor": (),
    "file": ("path", "file_name", "filename", "file_path", "filepath"),
    "url": (),
    "clip": (),
    "offset": (),
    "duration": (),
    "box": (),
    "point": (),
    "text_list": (),
    "image_info": (),
    "texts": (),
    "name": (),
    "contenturl": (),
    "src_video": (),
    "src_video_mask": (),
    "src_ref_images": (),
    "file_rejected": (),
    "extra": (),
}
_SIDE_KEYS = {
    "answers": (),
    "timestamps": ("timestamp",),
    "kto_tag": ("desirable", "label"),
    "reasoning_content": ("thinking",),
    "loss_weight": ("loss_scale", "sample_weight"),
    "page": ("page_number", "page_num", "page_no"),
    "page_index": ("page_idx",),
    "channel": ("channel_index", "channel_selector"),
    **{f"{scope}_{edge}": () for scope in ("clip", "video", "audio") for edge in ("start", "end")},
    "video_clip": (),
    "audio_clip": (),
}
"""Fields that mean something only beside certain others, and are no sign of a record."""
SPELLINGS = {field: (field, *others) for field, others in (_OTHER_KEYS | _SIDE_KEYS).items()}
"""Each field's keys. The first that has a value is read. The others count as unused."""
FIELD_OF = {key: field for field in _OTHER_KEYS for key in SPELLINGS[field]}
QUALIFIERS = frozenset(_SIDE_KEYS.keys() - {"answers"} | {"clip", "offset", "duration"})
"""These are read after the dialect, whichever it is, if the sample has something for them."""
OF_THE_ANSWER = ("kto_tag", "reasoning_content", "timestamps")
"""The qualifiers whose keys may as well hold a text to train on."""
_TARGETS = {key: field for field, keys in SPELLINGS.items() for key in keys}
MEDIA_FIELDS = ("image", "images", "video", "videos", "audio", "audios", "speech", "tensor")
TEXT_FIELDS = ("caption", "messages", "instruction", "output", "chosen", "text_list", "texts")

ColumnMap = dict[str, list[str]]
"""By field, the keys that --column names for it. No key means that the field is not read."""
FieldPath = tuple[str, tuple[str, ...]]
"""A key of the record, and the steps into its value."""


@lru_cache(4096)
def plain_key(key: str) -> str:
    """A key in the form in which keys are compared.

    >>> plain_key(" Image Path ")
    'image_path'
    """
    return re.sub(r"[\s-]+", "_", key.strip().lstrip("\ufeff")).lower()


def parse_names(flags: Sequence[str]) -> dict[str, str]:
    """The names that a repeatable flag lists, by their plain form.

    >>> parse_names(["a, Start Time", "b"])
    {'a': 'a', 'start_time': 'Start Time', 'b': 'b'}
    """
    names = (name.strip() for names in flags for name in names.split(","))
    return {plain_key(name): name for name in names if name}


def parse_columns(rules: Sequence[str]) -> ColumnMap:
    columns: ColumnMap = {}
    for rule in rules:
        target, equals, source = rule.partition("=")
        if not equals:
            raise SettingsError(f"--column {rule!r} is not TARGET=SOURCE, such as caption=title")
        if (field := _TARGETS.get(plain_key(target))) is None:
            raise SettingsError(
                f"--column {rule}: {target!r} is no field (the dataset's own name goes after the "
                f"'='); {suggest(plain_key(target), SPELLINGS)}"
            )
        sources = columns.setdefault(field, [])
        sources += [source] if source else []
        if len(sources) > 1 and field not in (*MEDIA_FIELDS, "caption"):
            raise SettingsError(
                f"--column gives {field!r} two sources; only media and captions may"
            )
    return columns


def path_to(source: str, keys: Collection[str]) -> FieldPath | None:
    """Where a dotted name leads. An exact key wins over one that differs in case or spaces."""
    for name, *steps in ([source], source.split(".")):
        alike = (key for key in keys if plain_key(key) == plain_key(name))
        if (key := name if name in keys else next(alike, None)) is not None:
            return key, tuple(steps)
    return None


_ABSENT = object()
_RECORDS_SHOWN = 100


class FieldLookup:
    """A value that --where, --user or --assistant names, by a key or a dotted path.

    A name after a list of objects gives a list.

    >>> record = {"Turns": [{"by": "a"}, {"by": "b"}]}
    >>> [FieldLookup(name, "")(record) for name in ("turns.by", "turns.-1.by", "turns.2")]
    [['a', 'b'], 'b', None]
    """

    def __init__(self, name: str, flag: str) -> None:
        self.name, self.flag = name, flag
        self._path: FieldPath | None = None

    def __call__(self, record: dict[str, Any]) -> Any:
        """None if it is missing."""
        value = self._find(record)
        if value is _ABSENT or is_missing(value):
            return None
        return _cleaned(value) if type(value) in (float, list) else value

    def is_in(self, record: dict[str, Any]) -> bool:
        return self._find(record) is not _ABSENT

    def _find(self, record: dict[str, Any]) -> Any:
        if self.name in record:
            return record[self.name]
        # Only an exact key is cached, since no key of a later record can outrank it.
        if not (path := self._path) or path[0] not in record:
            if not (path := path_to(self.name, record)):
                return _ABSENT
            self._path = path if self.name.startswith(f"{path[0]}.") else None
        return _inside(record[path[0]], path[1])


def _cleaned(value: Any, depth: int = 3) -> Any:
    if type(value) is float:
        return _as_written(value) if value == value else None
    return [_cleaned(item, depth - 1) for item in value] if depth and type(value) is list else value


def _as_written(number: float) -> float:
    """Drop the digits that a float32 gains as a Python float, which would make 0.7 < 0.7.

    >>> _as_written(0.699999988079071), _as_written(1 / 3), _as_written(123456.125)
    (0.7, 0.3333333333333333, 123456.125)
    """
    if len(repr(number)) < 14 or abs(number) > 1e6 or float(narrow := np.float32(number)) != number:
        return number
    return float(str(narrow))


def look_inside(value: Any, steps: Sequence[str]) -> Any:
    """Follow the remaining steps of a dotted name. None if they lead nowhere.

    >>> look_inside({"answers": ["a", "b"]}, ["answers", "1"]), look_inside("a", ["b"])
    ('b', None)
    """
    return None if (found := _inside(value, steps)) is _ABSENT else found


def _inside(value: Any, steps: Sequence[str]) -> Any:
    for number, step in enumerate(steps):
        value = structured(value)
        if isinstance(value, dict):
            value = value.get(step, _ABSENT)
        elif not isinstance(value, list):
            return _ABSENT
        elif step.removeprefix("-").isdecimal():
            value = value[int(step)] if -len(value) <= int(step) < len(value) else _ABSENT
        else:
            found = [_inside(item, steps[number:]) for item in value]
            if all(item is _ABSENT for item in found):
                return _ABSENT
            return [None if item is _ABSENT else item for item in found]
    return value


def require_somewhere(lookups: Iterable[FieldLookup], records: Iterable[Any]) -> None:
    """Refuse a name that no record has, as a typo. Usually only the first record is read."""
    unseen, names, seen = list(lookups), set[str](), 0
    for record in records if unseen else ():
        if isinstance(record, dict):
            if not (unseen := [lookup for lookup in unseen if not lookup.is_in(record)]):
                return
            if (seen := seen + 1) <= _RECORDS_SHOWN:
                names.update(_names(record, 3))
    if seen:
        quotes = "; text goes in quotes" if unseen[0].flag == "--where" else ""
        raise SettingsError(
            f"{unseen[0].flag}: no record has a field {unseen[0].name!r}{quotes}; "
            f"{suggest(unseen[0].name, sorted(names)[:200])}"
        )


def _names(value: Any, depth: int) -> Iterator[str]:
    value = value[0] if isinstance(value, list) and value else value
    for key, item in value.items() if depth and isinstance(value, dict) else ():
        yield str(key)
        yield from (f"{key}.{inner}" for inner in _names(item, depth - 1))
