"""What a record's own fields say of its media: the rate of its frames, and its budgets."""

from collections.abc import Container, Iterable, Mapping
from fractions import Fraction

import msgspec
from msgspec.structs import replace

from mmprep.errors import BadSample
from mmprep.models.budgets import Budgets
from mmprep.sample import Part, Sample, Video

_TYPES = {field.name: field.type for field in msgspec.structs.fields(Budgets)}
_FIELDS = {name: name for name in _TYPES} | {"fps": "target_fps"}
"""The field that sets each budget. Datasets use `fps` for the rate of the source."""


def with_source_rate(sample: Sample) -> Sample:
    """The record's `fps` is that of each video that states none. A file's own times still win."""
    if "fps" not in sample.extra:
        return sample
    stated = sample.extra["fps"]
    videos = [media for media in sample.media() if isinstance(media, Video)]
    listed = stated if isinstance(stated, list) else [stated] * len(videos)
    if len(listed) != len(videos):
        return sample
    rates = map(_rate, listed)

    def rated(part: Part) -> Part:
        if not isinstance(part, Video):
            return part
        rate = next(rates)
        return replace(part, fps=part.fps or rate)

    return sample.with_parts(rated)


def _rate(value: object) -> float | None:
    """None for what is no rate, such as the 0 or NaN of a file that could not be probed.

    >>> _rate("30000/1001"), _rate(25), _rate("n/a"), _rate(0)
    (29.97002997002997, 25.0, None, None)
    """
    frames, _, seconds = str(value).partition("/")
    try:
        rate = float(Fraction(float(frames)) / Fraction(float(seconds or 1)))
    except (ValueError, ArithmeticError):
        return None
    return rate if 1e-6 < rate < 1e6 else None


def record_budgets(sample: Sample) -> dict[str, object]:
    """By the budgets' names, and unchecked."""
    given = {name: sample.extra.get(field) for name, field in _FIELDS.items()}
    return {name: value for name, value in given.items() if value not in (None, "")}


def checked_budgets(given: Mapping[str, object], honoured: Container[str]) -> Budgets:
    """A field that is no budget for this model may hold anything."""
    values = {}
    for name in (name for name in given if name in honoured):
        try:  # Tables hold numbers as text, and whole numbers as floats.
            values[name] = msgspec.convert(given[name], _TYPES[name], strict=False)
        except msgspec.ValidationError as error:
            raise wrong_budget(f"{_FIELDS[name]} cannot be {given[name]!r:.80}: {error}") from None
    return Budgets.pick(values)


def wrong_budget(problem: object) -> BadSample:
    return BadSample("bad_record", f"the record's own budget is wrong: {problem}")


def count_budgets(given: Iterable[str], honoured: Container[str], notes: set[str]) -> None:
    for name in given:
        unused = ", which does not apply" * (name not in honoured)
        notes.add(f"the record's own {_FIELDS[name]}{unused}")
