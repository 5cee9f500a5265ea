"""What a run tells whoever watches it."""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mmprep.format.manifest import Manifest

_UNSEEN = re.compile(
    r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ufeff"
    r"\ud800-\udfff\U000e0000-\U000e007f]"
)


def visible(text: str) -> str:
    r"""With escapes for what steers a terminal, reorders text or cannot be seen. Lines stay.

    >>> print(visible("a\x1b[2J\u202eb"))
    a\x1b[2J\u202eb
    """
    return _UNSEEN.sub(lambda match: ascii(match[0])[1:-1], text)


def format_bytes(size: float) -> str:
    """
    >>> format_bytes(1234), format_bytes(5.67e12)
    ('1.2 kB', '5.7 TB')
    """
    power = sum(size >= 1000**exponent for exponent in (2, 3, 4))
    return f"{size / 1000 ** (power + 1):,.1f} {'kMGT'[power]}B"


class Progress:
    """Shows nothing. The command line has subclasses that do."""

    def start(self, label: str, total: int, done: int, unit: str) -> None:
        """A phase begins, with `done` of its `total` left over from an earlier run."""

    def advance(self, count: int) -> None:
        pass

    def stop(self) -> None:
        """The phase ends, well or not."""

    def advise(self, lines: list[str]) -> None:
        """Remarks, such as the output's likely size, or what would have saved the rejects."""

    def finished(self, folder: str, manifest: "Manifest", seconds: float | None) -> None:
        """A stage is complete. `seconds` is None if its output was current already."""
