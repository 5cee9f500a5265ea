"""Boxes and points as text, in the conventions of the model families."""

import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

from mmprep.chat.segments import ours

_KEY = re.compile(r"""["'](\w+)["']\s*:\s*\Z""")
_EXACT = 1e-6
"""Of a step. A value this near to one is on it, so that 0-1000 in gives the same out."""


@dataclass(frozen=True)
class ScaledBox:
    shares: tuple[float, ...]
    """Left, top, right and bottom, or x and y, from 0 to 1 across the picture."""
    size: tuple[int, int]
    """That picture's height and width."""
    label: str | None


_Written = tuple[list[float], str | None]


@dataclass(frozen=True)
class BoxFormat:
    steps: int | None
    """Across the picture. None counts its pixels."""
    spell: Callable[[Sequence[_Written]], str]
    tokens: tuple[str, ...] = ()
    """The markers that it writes."""
    is_json: bool = False
    as_shares: bool = False
    """Whether it divides by `steps` again."""

    def write(
        self, places: Sequence[ScaledBox], before: str = "", whole_answer: bool = False
    ) -> str:
        """Of consecutive places, which follow the text `before`.

        >>> BOX_FORMATS["llava"].write([ScaledBox((0.105, 0.2, 0.501, 1), (336, 336), None)])
        '[0.1, 0.2, 0.51, 1.0]'
        """
        written = [(self._numbers(place), place.label) for place in places]
        if _wants_numbers(before, any(place.label for place in places)):
            lists = [numbers for numbers, _ in written]
            return str(lists if lists[1:] else lists[0])
        if self.is_json and whole_answer:
            return "```json\n[\n\t" + ",\n\t".join(map(_object, written)) + "\n]\n```"
        return self.spell(written)

    def _numbers(self, place: ScaledBox) -> list[float]:
        """A box is rounded outwards, so that it still encloses what it marks."""
        height, width = (self.steps, self.steps) if self.steps else place.size
        values = [share * (width, height)[i % 2] for i, share in enumerate(place.shares)]
        if len(values) == 2:
            numbers = [round(value) for value in values]
        else:
            numbers = [math.floor(value + _EXACT) for value in values[:2]]
            numbers += [math.ceil(value - _EXACT) for value in values[2:]]
        return [number / width if self.as_shares else number for number in numbers]


def _wants_numbers(before: str, labelled: bool) -> bool:
    """Whether that text writes the JSON around the coordinates itself."""
    if not (key := _KEY.search(before[-80:])):
        return False
    return key[1].endswith("_2d") or (not labelled and before.count("{") > before.count("}"))


def _object(written: _Written) -> str:
    numbers, label = written
    fields: dict[str, object] = {"bbox_2d" if len(numbers) == 4 else "point_2d": numbers}
    return json.dumps(fields | ({"label": label} if label else {}), ensure_ascii=False)


def _json(written: Sequence[_Written]) -> str:
    objects = ", ".join(map(_object, written))
    return objects if len(written) == 1 else f"[{objects}]"


def _by_label(written: Sequence[_Written]) -> list[tuple[str | None, list[list[float]]]]:
    return [
        (label, [scaled[0] for scaled in run]) for label, run in groupby(written, lambda w: w[1])
    ]


_QWEN = "<|object_ref_start|>", "<|object_ref_end|>", "<|box_start|>", "<|box_end|>"
_INTERNVL = "<ref>", "</ref>", "<box>", "</box>"


def _qwen2(written: Sequence[_Written]) -> str:
    ref, ref_end, box, box_end = map(ours, _QWEN)
    text = ""
    for label, run in _by_label(written):
        text += ref + label + ref_end if label else ""
        for numbers in run:
            corners = zip(numbers[::2], numbers[1::2], strict=True)
            text += box + ",".join(f"({x},{y})" for x, y in corners) + box_end
    return text


def _internvl(written: Sequence[_Written]) -> str:
    ref, ref_end, box, box_end = map(ours, _INTERNVL)
    return "".join(
        (ref + label + ref_end if label else "") + f"{box}{run}{box_end}"
        for label, run in _by_label(written)
    )


def _llava(written: Sequence[_Written]) -> str:
    return ", ".join(f"{label}: {numbers}" if label else str(numbers) for numbers, label in written)


BOX_FORMATS = {
    "qwen2-vl": BoxFormat(1000, _qwen2, _QWEN),
    "qwen2.5-vl": BoxFormat(None, _json, is_json=True),
    "qwen3-vl": BoxFormat(1000, _json, is_json=True),
    "internvl": BoxFormat(1000, _internvl, _INTERNVL),
    "llava": BoxFormat(100, _llava, as_shares=True),
}
