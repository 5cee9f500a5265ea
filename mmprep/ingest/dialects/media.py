"""The media that a record lists beside its text, and placing it at the text's placeholders."""

import re
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from mmprep.errors import BadSample
from mmprep.ingest.dialects.context import ParseContext
from mmprep.ingest.values import (
    Fields,
    TarMedia,
    bad_record,
    kind_of,
    structured,
    suffix_of,
)
from mmprep.sample import (
    MEDIA_TYPES,
    AnyMedia,
    Audio,
    Image,
    Media,
    Text,
    Turn,
    Video,
)

ListedMedia = dict[str, list[AnyMedia]]
"""By kind, with `speech` as a kind of its own."""

_FIELD_KINDS = {
    **{field: kind for kind in MEDIA_TYPES for field in (kind, f"{kind}s")},
    "speech": "speech",
}
_UNTYPED = (("file", "image"), ("url", "image"), ("contenturl", "video"))
"""Fields whose media is of the kind that its name shows, or else of this one."""
_OTHER_FIELDS = frozenset(["channels", *dict(_UNTYPED)])


def items_of(value: Any) -> list[Any]:
    if type(value) is str and value[:1] != "[":
        return [value] if value else []
    value = structured(value)
    return value if isinstance(value, list) else [value]


def name_of(item: Any) -> str:
    """The file name of media in any form; empty if it has none."""
    name = item.get("path") if isinstance(item, dict) else item
    return name if isinstance(name, str) else name.name if isinstance(name, TarMedia) else ""


def _is_frame(item: Any) -> bool:
    return kind_of(name := name_of(item)) == "image" and suffix_of(name) != "gif"


def video_of(item: Any, context: ParseContext) -> Video:
    if isinstance(item, list) and item:
        return Video(frames=[context.media(Image, frame) for frame in item])
    return context.media(Video, item)


def recording_of(files: list[Any], context: ParseContext) -> Audio:
    """From one file for each channel."""
    channels = [context.media(Audio, file) for file in files]
    if not channels or any(file.clip or file.channel is not None for file in channels):
        raise bad_record("a recording's 'channels' must be whole files; cut the recording itself")
    return Audio(channels=channels)


def by_suffix(item: Any, context: ParseContext, default: str) -> AnyMedia:
    """Media of the kind that its suffix shows, for a field that can hold any kind."""
    if isinstance(item, list):
        return video_of(item, context)
    name = name_of(item)
    kind = "video" if name.endswith("/") or suffix_of(name) == "npy" else kind_of(name) or default
    return context.media(MEDIA_TYPES[kind], item)


def listed_media(fields: Fields, context: ParseContext) -> ListedMedia:
    listed: ListedMedia = {}
    for field, value in fields.items():
        if (kind := _FIELD_KINDS.get(field)) is None:
            continue
        if field == "image" and type(value) is str and value[0] != "[":  # The usual record.
            listed.setdefault(kind, []).append(context.media(Image, value))
            continue
        if not (items := items_of(value)):
            continue
        # Some converters write the same files under two keys.
        if field != kind and items == items_of(fields.get(kind)):
            continue
        media: list[AnyMedia] = listed.setdefault(kind, [])
        if kind == "video":
            groups = [items] if all(map(_is_frame, items)) else items
            media += [video_of(group, context) for group in groups]
            continue
        for item in items:
            media.append(context.media(MEDIA_TYPES.get(kind, Audio), item))
            if kind == "speech":
                media[-1].purpose = "speech"
    if _OTHER_FIELDS.isdisjoint(fields):
        return listed
    if "channels" in fields:
        listed.setdefault("audio", []).append(recording_of(fields["channels"], context))
    for key, default in _UNTYPED:
        if key in fields:
            for item in items_of(fields[key]):
                found = by_suffix(item, context, default)
                listed.setdefault(found.kind, []).append(found)
    return listed


_TAG_KINDS = {
    **{name: name for name in ("image", "video", "audio", "speech")},
    "sound": "audio",
    "IMG_CONTEXT": "image",
    "VIDEO_CONTEXT": "video",
}
_PLACEHOLDER = re.compile(
    rf"<(?:({'|'.join(_TAG_KINDS)})|sound-(\d{{1,6}})"
    r"""|img src=(?:"([^"<>]+)"|'([^'<>]+)') ?/?|img>([^<>\n]+)</img)>"""
)
_ASR_TAG = re.compile(r"<eng?><asr>\n|\n?<eng?><asr>")
_STANDS_IN = (("video", "image"), ("speech", "audio"), ("audio", "speech"))
"""A record that lists only the first kind may mark it with the second kind's placeholder."""


class MediaPlaceholder(Struct, gc=False):
    """A place for the next listed item of a kind, or for item `number`, counted from 1."""

    kind: str
    number: int | None = None
    written: str | None = None


def split_placeholders(text: str, listed: ListedMedia, context: ParseContext) -> list[Any]:
    """Text and placeholders. The newline that sets off leading or trailing ones goes with them:
    it is the dialect's layout, and each chat template has its own.

    >>> split_placeholders("<image>\\nColour?", {}, ParseContext())[1]
    Text(text='Colour?', alternatives=())
    """
    if "<" not in text or not context.placeholders:
        return [Text(text)]
    if text.startswith("<image>\n") and "<" not in (rest := text[8:]) and rest:
        return [MediaPlaceholder("image", None, "<image>\n"), Text(rest)]  # Most records.
    if "audio" in listed or "speech" in listed:
        text = _ASR_TAG.sub("", text)
    texts, marks, position = [], list[MediaPlaceholder | Image](), 0
    for match in _PLACEHOLDER.finditer(text):
        if match[1] or match[2]:
            marks.append(
                MediaPlaceholder(_TAG_KINDS[match[1]])
                if match[1]
                else MediaPlaceholder("audio", int(match[2]))
            )
        elif listed:
            continue  # The record has its own way to name media, so this is HTML.
        else:
            marks.append(context.media(Image, match[3] or match[4] or match[5]))
            context.references[-1].by_base_name = True
        marks[-1].written = match[0] if match[1] or match[2] else "<image>"
        texts.append(text[position : match.start()])
        position = match.end()
    texts.append(text[position:])
    for i in range(1, len(texts)):
        if texts[i - 1]:
            break
        if texts[i].startswith("\n"):
            texts[i], marks[i - 1].written = texts[i][1:], f"{marks[i - 1].written}\n"
    for i in reversed(range(len(texts) - 1)):
        if texts[i + 1]:
            break
        if texts[i].endswith("\n"):
            texts[i], marks[i].written = texts[i][:-1], f"\n{marks[i].written}"
    pieces: list[Any] = []
    for piece, mark in zip(texts, [*marks, None], strict=True):
        if piece:
            pieces.append(Text(piece))
        if mark is not None:
            pieces.append(mark)
    return pieces or [Text("")]


def slots_in(turns: Sequence[Turn]) -> list[tuple[list[Any], int, MediaPlaceholder]]:
    """Each slot, with the content that holds it and its place there."""
    slots = []
    for turn in turns:
        content: list[Any] = turn.content
        for place, part in enumerate(content):
            if type(part) is MediaPlaceholder:
                slots.append((content, place, part))
    return slots


def fill_slots(turns: Sequence[Turn], listed: ListedMedia, tags_count: bool = False) -> None:
    """Replace the slots in `turns`. Media without any placeholder opens the first prompt.

    With `tags_count`, not if an answer or a system prompt has a tag for it.
    """
    slots = slots_in(turns)
    if len(slots) == 1 == len(listed):  # The usual record.
        content, place, slot = slots[0]
        if len(only := listed.get(slot.kind, [])) == 1 and slot.number is None:
            content[place], only[0].written = only[0], slot.written
            return
    if not (slots or listed):
        return

    listed = _reconciled(listed, [slot for _, _, slot in slots])
    unplaced = []
    for kind in dict.fromkeys(["image", "video", *listed, *(slot.kind for _, _, slot in slots)]):
        media = listed.get(kind, [])
        if of_kind := [slot for _, _, slot in slots if slot.kind == kind]:
            _number(of_kind, kind, len(media))
        elif media and not _also_typed(media, turns):
            unplaced += media
    for content, place, slot in slots:
        content[place] = listed[slot.kind][(slot.number or 0) - 1]
        if "\n" not in (content[place].written or ""):  # A sound may be named twice.
            content[place].written = slot.written
    if unplaced:
        if tags_count:
            _require_untagged(turns, {media.kind for media in unplaced})
        prompts = [turn for turn in turns if turn.role in ("user", "document")]
        if not prompts:
            raise BadSample("bad_record", "media is listed but no turn is the user's; add one")
        prompts[0].content[:0] = unplaced


def _require_untagged(turns: Sequence[Turn], kinds: set[str]) -> None:
    for turn in turns:
        for part in turn.content if turn.role in ("assistant", "system") else ():
            for kind in kinds:
                if type(part) is Text and f"<{kind}>" in part.text:
                    raise BadSample(
                        "placeholder_mismatch",
                        f"the only <{kind}> is in the {turn.role}'s turn, and listed media goes "
                        "only into prompts; move the tag, or add --no-placeholders if it is text",
                    )


def _reconciled(listed: ListedMedia, slots: Sequence[MediaPlaceholder]) -> ListedMedia:
    """Give each slot the kind that the record means by it."""
    marked = {slot.kind for slot in slots}
    match listed.get("audio"):  # In NeMo's prompts, each file of a list may have a place.
        case [Audio(channels=[*files])] if sum(slot.kind == "audio" for slot in slots) > 1:
            listed = {**listed, "audio": [*files]}
    sounds, speech = ([item.path for item in listed.get(k, ())] for k in ("audio", "speech"))
    if sounds == speech and all(sounds) and not marked >= {"audio", "speech"}:
        listed = {kind: media for kind, media in listed.items() if kind != "speech"}
    for kind, other in _STANDS_IN:
        if kind in listed and other not in listed and (kind not in marked or kind != "video"):
            for slot in slots:
                if slot.kind == other:
                    slot.kind = kind
    return listed


def _also_typed(media: Sequence[Media], turns: Sequence[Turn]) -> bool:
    typed = [p.path for turn in turns for p in turn.content if isinstance(p, type(media[0]))]
    if typed and not all(item.path and item.path in typed for item in media):
        raise BadSample(
            "placeholder_mismatch",
            f"the record lists {len(media)} {media[0].kind} file(s), but its turns hold "
            f"{len(typed)} other(s) and no placeholder; name each file in one way",
        )
    return bool(typed)


def _number(slots: Sequence[MediaPlaceholder], kind: str, files: int) -> None:
    """Number the unnumbered slots, and check that the slots name every file and no other."""
    plain = [slot for slot in slots if slot.number is None]
    for number, slot in enumerate(plain, 1):
        slot.number = number
    named = {slot.number or 0 for slot in slots}
    if named != set(range(1, files + 1)):
        numbers = "" if len(plain) == len(slots) else f" (numbered {sorted(named)!r:.80})"
        may_be_text = not files and any(slot.written for slot in slots)  # Typed parts are not.
        as_text = ", or add --no-placeholders if the tags are just text" * may_be_text
        raise BadSample(
            "placeholder_mismatch",
            f"the prompts have {len(slots)} {kind} placeholder(s){numbers} but the record lists "
            f"{files} {kind} file(s); make them agree{as_text}",
        )
