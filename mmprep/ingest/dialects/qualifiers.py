"""A record's fields that qualify what its dialect has read, such as clips, verdicts and weights.

Each has an effect only if the sample has something for it: beside a PNG, `page` is metadata.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from mmprep import storage
from mmprep.ingest.dialects.context import ParseContext
from mmprep.ingest.dialects.selection import clip_of, count_of, segment_of
from mmprep.ingest.dialects.turns import judge, loss_weight, only_last_answer
from mmprep.ingest.dialects.unread import is_new_reasoning
from mmprep.ingest.values import (
    Fields,
    as_number,
    bad_record,
    brief,
    structured,
    suffix_of,
    text_of,
    truth,
)
from mmprep.sample import Audio, Image, Sample, TimeRange, Turn, Video

_TIMED = (Video, Audio)
_PAGED_SUFFIXES = ("pdf", "tif", "tiff", "heic", "heif")
_PAGED_HEADS = (b"%PDF", b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def qualify(given: Fields, named: Collection[str], sample: Sample, context: ParseContext) -> None:
    """Removes from `given` those that it honours. The `named` ones are sure to be meant."""
    for field in list(given):
        if field in given and (read := _READERS.get(field)):
            read(field, given, field in named, sample, context)


def _verdict(field: str, given: Fields, named: bool, sample: Sample, context: ParseContext) -> None:
    # A `label` of 0 or 1 may as well be a class.
    if not named and (truth(given[field]) is None or as_number(given[field]) is not None):
        return
    if answer := _last_answer(sample):
        only_last_answer(sample.messages)
        judge(answer, given.pop(field), context)
    elif named and not truth(given[field]):
        raise bad_record("there is a 'kto_tag', but no lone answer at the end for it to judge")


def _weight(field: str, given: Fields, named: bool, sample: Sample, _: ParseContext) -> None:
    if not named and as_number(given[field]) in (None, 0, 1):
        return
    if not (weight := loss_weight(given.pop(field), "the record's loss weight", "with its key")):
        raise bad_record(
            "the record's loss weight is 0, so nothing of it is trained; leave such records out "
            "with --where"
        )
    sample.loss_weight = weight


def _reasoning(field: str, given: Fields, named: bool, sample: Sample, _: ParseContext) -> None:
    answer = _last_answer(sample)
    is_meant = named or (type(given[field]) is str and is_new_reasoning(given[field], sample))
    if answer and not answer.reasoning_content and is_meant:
        answer.reasoning_content = text_of(given.pop(field), "the reasoning")


def _last_answer(sample: Sample) -> Turn | None:
    return None if sample.chosen or (last := sample.messages[-1]).role != "assistant" else last


def _page(field: str, given: Fields, named: bool, sample: Sample, context: ParseContext) -> None:
    images, first = [item for item in sample.media() if type(item) is Image], int(field == "page")
    if paged := [image for image in images if named or _has_pages(image, context)]:
        _set(paged, "page", count_of(given.pop(field), field, first) + 1 - first)


def _channel(field: str, given: Fields, named: bool, sample: Sample, _: ParseContext) -> None:
    """Text is the name of a YouTube channel, or of one of ms-swift's losses."""
    is_meant = named or as_number(given[field]) is not None
    if is_meant and (sounds := [item for item in sample.media() if type(item) is Audio]):
        _set(sounds, "channel", count_of(given.pop(field), field, 0))


def _timed(field: str, sample: Sample) -> list[Video | Audio]:
    """The media that a field such as `clip_start` or `video_clip` is about."""
    scope = field.partition("_")[0]
    timed = [item for item in sample.media() if isinstance(item, _TIMED)]
    return [item for item in timed if item.kind == scope] if scope in ("video", "audio") else timed


def _clip(field: str, given: Fields, named: bool, sample: Sample, context: ParseContext) -> None:
    """A CLIP score is no clip, and a `video_clip` may be the name of one."""
    items, is_range = _timed(field, sample), isinstance(structured(given[field]), list)
    if items and (is_range or named or field == "clip"):
        _cut(items, clip_of(given.pop(field)), context)
    elif is_range:
        raise bad_record(
            f"there is a {field!r} but no video or sound for it; add one, or --ignore {field} if "
            "it is harmless"
        )


def _edges(field: str, given: Fields, _: bool, sample: Sample, context: ParseContext) -> None:
    if items := _timed(field, sample):
        scope = field.partition("_")[0]
        edges = [given.pop(f"{scope}_start", 0), given.pop(f"{scope}_end", None)]
        _cut(items, clip_of(edges), context)


def _offset(field: str, given: Fields, named: bool, sample: Sample, context: ParseContext) -> None:
    """Only for sounds is there a convention that it is seconds."""
    if (items := _timed(field, sample)) and (named or Audio in map(type, items)):
        _cut(items, segment_of(given.pop(field), given.pop("duration", None)), context)


_READERS: dict[str, Callable[[str, Fields, bool, Sample, ParseContext], None]] = {
    "kto_tag": _verdict,
    "reasoning_content": _reasoning,
    "loss_weight": _weight,
    "page": _page,
    "page_index": _page,
    "channel": _channel,
    "offset": _offset,
    **dict.fromkeys(["clip", "video_clip", "audio_clip"], _clip),
    **{
        f"{scope}_{edge}": _edges
        for scope in ("clip", "video", "audio")
        for edge in ("start", "end")
    },
}


def _cut(items: list[Video | Audio], clip: TimeRange, context: ParseContext) -> None:
    _set(items if len(items) == 1 else _on_one_clock(items, clip, context), "clip", clip)


def _on_one_clock(
    items: list[Video | Audio], clip: TimeRange, context: ParseContext
) -> list[Video | Audio]:
    """A video and its own sound are cut alike. A spoken question beside a video is not cut."""
    videos = [context.identity(item) for item in items if isinstance(item, Video)]
    others = [item for item in items if videos and context.identity(item) not in videos]
    if any(item.purpose != "speech" for item in others):
        raise bad_record(
            f"the clip {list(clip)} could be of the video alone, or of the sound in another file "
            "too; say which with --column video_clip=clip, and --column audio_clip=clip for both"
        )
    return [item for item in items if not any(item is other for other in others)]


def _has_pages(image: Image, context: ParseContext) -> bool:
    if (head := context.embedded(image)) is None:
        if image.offset is None:
            return suffix_of(image.path) in _PAGED_SUFFIXES
        with storage.open_media(image.path, image.offset, image.size) as member:
            head = member.read(12)
    return head.startswith(_PAGED_HEADS) or head[4:11] == b"ftyphei"


def _set(items: Sequence[Image | Video | Audio], name: str, value: Any) -> None:
    for item in items:
        if (earlier := getattr(item, name)) is not None and not _agree(earlier, value):
            raise bad_record(
                f"the record gives one {item.kind} the {name} {brief(earlier)} and also "
                f"{brief(value)}; remove one, or add --ignore with its key"
            )
        setattr(item, name, value)


def _agree(first: Any, second: Any) -> bool:
    """An end that is an offset plus a duration may differ in its last digits."""
    if isinstance(first, tuple) and None not in (*first, *second):
        return all(abs(a - b) < 1e-3 for a, b in zip(first, second, strict=True))
    return bool(first == second)
