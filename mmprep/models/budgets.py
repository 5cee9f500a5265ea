"""How much of its media a sample keeps. A record can set any of these for itself."""

from collections.abc import Container, Iterable, Mapping
from fractions import Fraction
from typing import Annotated, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from mmprep.errors import BadSample, SettingsError
from mmprep.sample import Part, Sample, Video
from mmprep.settings import Settings, flag

Count = Annotated[int, Meta(ge=1, le=1 << 40)] | None
_TileCount = Annotated[int, Meta(ge=1, le=4096)] | None
_FrameCount = Annotated[int, Meta(ge=1, le=1_000_000)] | None


class Budgets(Settings, frozen=True, kw_only=True):
    """None means the checkpoint's or the preset's own."""

    min_pixels: Annotated[Count, Meta(description="Least area of an image, in pixels.")] = None
    max_pixels: Annotated[Count, Meta(description="Largest area of an image, in pixels.")] = None
    video_min_pixels: Annotated[Count, Meta(description="Least area of a video frame.")] = None
    video_max_pixels: Annotated[Count, Meta(description="Largest area of a video frame.")] = None
    total_pixels: Annotated[
        Count, Meta(description="Most pixels of a sample, shared by its images and videos.")
    ] = None
    min_tiles: Annotated[_TileCount, Meta(description="Least tiles of an image.")] = None
    max_tiles: Annotated[
        _TileCount, Meta(description="Most tiles of an image besides its overview.")
    ] = None
    total_tiles: Annotated[
        Count, Meta(description="Most tiles of a sample, shared by its images.")
    ] = None
    frame_sampling: Annotated[
        Literal["uniform", "stride", "segments", "middles", "periods", "qwen", "target-rate"]
        | None,
        Meta(description="How frames are chosen, in place of the model's own rule."),
    ] = None
    fps: Annotated[
        Annotated[float, Meta(ge=1e-6, le=1000)] | None,
        Meta(description="Frames kept per second of video."),
    ] = None
    min_frames: Annotated[_FrameCount, Meta(description="Least frames kept of a video.")] = None
    max_frames: Annotated[_FrameCount, Meta(description="Most frames kept of a video.")] = None
    total_frames: Annotated[
        Count, Meta(description="Most frames of a sample, shared by its videos.")
    ] = None
    max_windows: Annotated[
        Count, Meta(description="Most 30 s windows kept of a sound. Cuts are counted.")
    ] = None
    window_overlap: Annotated[
        Annotated[float, Meta(ge=0, le=29)] | None,
        Meta(description="Seconds that a window shares with the next."),
    ] = None
    audio_level: Annotated[
        Literal["keep", "peak", "peak-int16"] | None,
        Meta(description="`peak` scales each sound to a peak of 1; `peak-int16` also rounds it."),
    ] = None
    audio_channel: Annotated[
        Literal["mean", "first", "first-unless-mp3"] | None,
        Meta(description="Which channels are heard, unless a record has a `channel`."),
    ] = None

    def given(self) -> list[str]:
        return [name for name in Budgets.__struct_fields__ if getattr(self, name) is not None]

    def bounds(self, low: str, high: str, least: int, most: int) -> tuple[int, int]:
        """A bound that is given pushes the model's other bound out of its way."""
        given_least, given_most = getattr(self, low), getattr(self, high)
        if given_least and given_most and given_least > given_most:
            raise SettingsError(
                f"{flag(low)} {given_least} is above {flag(high)} {given_most}; change one of them"
            )
        return (
            given_least or min(least, given_most or least),
            given_most or max(most, given_least or most),
        )


SIZES = {
    "image": ("min_pixels", "max_pixels", "min_tiles", "max_tiles"),
    "video": ("video_min_pixels", "video_max_pixels"),
    "audio": (),
}
"""By kind, the budgets that a family's `size_arguments` cover."""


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
