"""A loaded model as plain data. Unlike a pickle, that can name only records of our own."""

import dataclasses
import importlib
from datetime import datetime
from fractions import Fraction
from functools import partial
from types import FunctionType
from typing import Any

import msgspec
import numpy as np

_HOMES = ("mmprep.chat.", "mmprep.format.", "mmprep.generation.", "mmprep.media.", "mmprep.models.")
_SETTINGS = "mmprep.encode.settings"
_FUNCTION_HOMES = ("mmprep.chat.", "mmprep.models.families.", "mmprep.models.parts.")
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}


class NotPlain(Exception):
    """It holds an object of another package, such as a processor."""


def as_data(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, float, str, bytes):
        return value
    if kind in _COLLECTIONS.values():
        return [kind.__name__, list(map(as_data, value))]
    if kind is dict:
        return ["dict", [[as_data(key), as_data(entry)] for key, entry in value.items()]]
    if kind is np.ndarray and not value.dtype.hasobject:
        return ["array", value.dtype.str, value.shape, value.tobytes()]
    if kind is Fraction:
        return ["fraction", str(value)]
    if kind is partial:
        return ["partial", *map(as_data, (value.func, value.args, value.keywords))]
    if kind is datetime or value is msgspec.UNSET:
        return ["now" if kind is datetime else "unset"]
    named = value if kind is FunctionType else kind
    place = [named.__module__, named.__qualname__]
    if _named(*place) is not named:
        raise NotPlain(place)
    if kind is FunctionType:
        return ["function", *place]
    return ["record", *place, {name: as_data(getattr(value, name)) for name in _fields(kind)}]


def from_data(data: Any) -> Any:
    match data:
        case [str(name), list(items)] if name in _COLLECTIONS:
            return _COLLECTIONS[name](map(from_data, items))
        case ["dict", list(pairs)]:
            return {from_data(key): from_data(entry) for key, entry in pairs}
        case ["array", str(dtype), list(shape), bytes(values)]:
            return np.frombuffer(values, dtype).reshape(shape).copy()
        case ["fraction", str(text)]:
            return Fraction(text)
        case ["partial", function, arguments, keywords]:
            return partial(from_data(function), *from_data(arguments), **from_data(keywords))
        case ["now"]:
            return datetime.now()
        case ["unset"]:
            return msgspec.UNSET
        case ["function", str(module), str(name)] if (
            type(found := _named(module, name)) is FunctionType
        ):
            return found
        case ["record", str(module), str(name), dict(fields)]:
            return _record(_named(module, name), {n: from_data(v) for n, v in fields.items()})
        case list() | dict():
            raise NotPlain(data[:1])
    return data


def _named(module: str, name: str) -> Any:
    """Only what these modules of ours define themselves: records, and functions that write text."""
    if not (module.startswith(_HOMES) or module == _SETTINGS):
        raise NotPlain(module)
    found = getattr(importlib.import_module(module), name, None)
    is_function = type(found) is FunctionType and module.startswith(_FUNCTION_HOMES)
    if getattr(found, "__module__", None) != module or not (is_function or isinstance(found, type)):
        raise NotPlain(name)
    return found


def _fields(kind: type) -> tuple[str, ...]:
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    names: tuple[str, ...] | None = getattr(
        kind, "__struct_fields__", getattr(kind, "_fields", None)
    )
    if names is None:
        raise NotPlain(kind)
    return names


def _record(kind: Any, values: dict[str, Any]) -> Any:
    if tuple(values) != _fields(kind):
        raise NotPlain(kind)
    if not dataclasses.is_dataclass(kind):
        return kind(**values)
    record: Any = object.__new__(kind)  # type: ignore[arg-type]
    vars(record).update(values)
    return record
