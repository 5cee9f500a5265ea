"""Looking up dotted names in a record."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from mmprep.errors import SettingsError
from mmprep.query.values import is_missing, structured
from mmprep.settings import suggest

FieldPath = tuple[str, tuple[str, ...]]
"""A key of the record, and the steps into its value."""
_ABSENT = object()
_RECORDS_SHOWN = 100


@lru_cache(4096)
def plain_key(key: str) -> str:
    """A key in the form in which keys are compared.

    >>> plain_key(" Image Path ")
    'image_path'
    """
    return re.sub(r"[\s-]+", "_", key.strip().lstrip("\ufeff")).lower()


def path_to(source: str, keys: Collection[str]) -> FieldPath | None:
    """Where a dotted name leads. An exact key wins over one that differs in case or spaces."""
    for name, *steps in ([source], source.split(".")):
        alike = (key for key in keys if plain_key(key) == plain_key(name))
        if (key := name if name in keys else next(alike, None)) is not None:
            return key, tuple(steps)
    return None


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
