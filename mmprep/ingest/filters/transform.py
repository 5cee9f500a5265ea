"""--transform: the user's own function from a record to a record."""

import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Any, Self

from mmprep import storage
from mmprep.errors import BadSample, SettingsError
from mmprep.format.manifest import digest
from mmprep.ingest.dialects.builder import as_object
from mmprep.ingest.inputs.objects import stored_value
from mmprep.ingest.values import TarMedia, bad_record, brief, normalise
from mmprep.settings import suggest


def split_transform(text: str) -> tuple[str, str]:
    """
    >>> split_transform("code/clean.py:fix")
    ('code/clean.py', 'fix')
    """
    path, _, function = text.rpartition(":")
    if not (path.endswith(".py") and function.isidentifier()):
        raise SettingsError(f"--transform {text!r} is not FILE.py:FUNCTION, as in clean.py:fix")
    return path, function


@dataclass(frozen=True)
class RecordTransform:
    """It carries the file's source, so workers run what was digested, and need no such file."""

    path: str
    function: str
    source: bytes

    @classmethod
    def read(cls, text: str) -> Self:
        path, function = split_transform(text)
        if storage.file_size(path) is None:
            raise SettingsError(f"--transform {path} is not a file; correct it")
        _load(transform := cls(path, function, storage.read(path)))
        return transform

    def digest(self) -> str:
        return digest(self.source)

    def __call__(self, record: Any) -> dict[str, Any] | None:
        # A copy, since readers share values among records.
        given, function = normalise(as_object(record), lambda value: value), _load(self)
        try:
            changed = function(given)
        except (Exception, SystemExit) as error:
            raise bad_record(
                f"--transform {_described(error, self.path)}; mend the function or the record"
            ) from None
        if changed is None:
            return None
        if not isinstance(changed, dict):
            raise bad_record(
                f"{self.path}:{self.function} returned {brief(changed)}; return a dict, or None "
                "to leave the record out"
            )
        stored: dict[str, Any] = normalise(changed, _stored)
        return stored

    def each(self, records: Iterable[Any]) -> Iterator[Any]:
        """Of those that it neither fails on nor leaves out."""
        for record in records:
            with suppress(BadSample):
                yield self(record)


def _stored(value: Any) -> Any:
    return value if isinstance(value, TarMedia) else stored_value(value)


def _described(error: BaseException, path: str) -> str:
    """With the last line of the user's file that it passed through."""
    lines = [n for f, n in traceback.walk_tb(error.__traceback__) if f.f_code.co_filename == path]
    where = f"{path}:{lines[-1]}" if lines else path
    return f"{where} raised {type(error).__name__}: {str(error)[:300]}"


@cache
def _load(transform: RecordTransform) -> Callable[[dict[str, Any]], object]:
    module = ModuleType(f"mmprep_transform_{transform.digest()}")
    module.__file__ = transform.path
    sys.modules[module.__name__] = module  # Dataclasses look their module up.
    try:
        exec(compile(transform.source, transform.path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise SettingsError(f"--transform {_described(error, transform.path)}; mend it") from None
    functions = {name: value for name, value in vars(module).items() if callable(value)}
    if transform.function not in functions:
        hint = suggest(transform.function, functions) if functions else "define it"
        raise SettingsError(
            f"--transform {transform.path} has no function {transform.function!r}; {hint}"
        )
    function: Callable[[dict[str, Any]], object] = functions[transform.function]
    return function
