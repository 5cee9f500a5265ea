"""Top-level keys apply to those datasets that can use them."""

from collections.abc import Collection, Iterable
from typing import TypeVar

from mmprep.errors import SettingsError
from mmprep.settings import Inapplicable, Settings

S = TypeVar("S", bound=Settings)


class Inheritance:
    """For one stage, the top-level settings for which each dataset has no use."""

    def __init__(self, datasets: Iterable[str]) -> None:
        self._refusals = {name: dict[str, str]() for name in datasets}

    def applicable(
        self, dataset: str, settings: S, inherited: Collection[str], inapplicable: Inapplicable
    ) -> S:
        """Without the inherited settings that do not apply. The stage refuses a dataset's own."""
        unused = settings.refusals({n: inapplicable[n] for n in inapplicable if n in inherited})
        self._refusals[dataset] |= unused
        return settings.without(unused)

    def require_used(self) -> None:
        """A key that serves no dataset is a mistake."""
        first, *others = self._refusals.values()
        for name, message in first.items():
            if all(name in refusals for refusals in others):
                raise SettingsError(message)
