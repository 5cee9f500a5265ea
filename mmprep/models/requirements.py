"""Installed with `--no-deps`, as a reader, mmprep may meet libraries that it cannot rely on."""

import re
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, requires, version


def _numbers(text: str) -> list[int]:
    """
    >>> _numbers("5.19.0.dev0"), _numbers("2.6.0+cu124")
    ([5, 19, 0], [2, 6, 0])
    """
    return [int(number) for number in re.split(r"[^\d.]", text)[0].split(".") if number]


@cache
def unmet(*names: str) -> str:
    """The requirements for these packages that the installed ones do not meet, for a message."""
    floors, lacking = dict[str, str](), []
    with suppress(PackageNotFoundError):  # A bare checkout declares nothing.
        floors = dict(line.split(">=") for line in requires("mmprep") or () if _is_floor(line))
    for name in (name for name in names if name in floors):
        try:
            if _numbers(found := version(name)) < _numbers(floors[name]):
                lacking.append(f"{name}>={floors[name]} (not {found})")
        except PackageNotFoundError:
            lacking.append(name)
    return ", ".join(lacking)


def _is_floor(line: str) -> bool:
    return bool(re.fullmatch(r"[\w-]+>=[\d.]+", line))
