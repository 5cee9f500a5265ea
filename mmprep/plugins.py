"""Loading what other packages register through entry points."""

from collections.abc import Callable, Iterator
from importlib.metadata import entry_points
from typing import Any

from mmprep.errors import SettingsError


def load_plugins(
    group: str,
    is_valid: Callable[[object], bool],
    expected: str,
    name: str | None = None,
    skip_broken: bool = False,
) -> Iterator[Any]:
    """All of the group in the order of their names, or only those with this `name`."""
    for entry in sorted(entry_points(group=group), key=lambda entry: entry.name):
        if name in (None, entry.name):
            try:
                if not is_valid(value := entry.load()):
                    raise TypeError(f"it is not {expected}")
            except Exception as error:  # Another package's code can raise anything.
                if skip_broken:
                    continue
                raise SettingsError(
                    f"{entry.name!r} of {group}, which is registered as {entry.value}, cannot be "
                    f"loaded ({error}); mend or uninstall its package"
                ) from None
            yield value
