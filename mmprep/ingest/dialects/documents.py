"""Dialects outside any chat: captions, generation data and interleaved pages."""

from itertools import groupby
from typing import Any

from mmprep.ingest.dialects.chats import read_messages
from mmprep.ingest.dialects.context import ParseContext
from mmprep.ingest.dialects.media import (
    by_suffix,
    fill_slots,
    items_of,
    listed_media,
    split_placeholders,
)
from mmprep.ingest.values import Fields, bad_record, brief, structured, text_of
from mmprep.sample import AnyMedia, Image, Part, Purpose, Sample, Text, Turn

_CONDITIONS: dict[str, tuple[Purpose, str]] = {
    "src_video": ("source", "video"),
    "src_video_mask": ("mask", "video"),
    "src_ref_images": ("reference", "image"),
}


def read_caption(fields: Fields, sample: Sample, context: ParseContext) -> None:
    """Media, then its caption. Either may be absent."""
    listed = listed_media(fields, context)
    captions = _captions(fields.get("caption", fields.get("name", [])))
    if 1 < len(captions) == sum(map(len, listed.values())):
        raise bad_record(
            f"the record lists {len(captions)} files and as many captions, so each may have its "
            "own; give each a record, or pick one with --column caption=KEY.0"
        )
    text: list[Part] = [Text(captions[0], tuple(captions[1:]))] if captions else []
    turn = Turn("document", [*text])
    # A caption that mentions <image> is only text. A page with a list of media places them by it.
    if len(captions) == 1 and listed and (_LISTS & fields.keys() or captions[0].startswith(_OPENS)):
        turn.content = split_placeholders(captions[0], listed, context)
    fill_slots([turn], listed)
    if not fields.keys().isdisjoint(_CONDITIONS):
        after = max((i for i, p in enumerate(turn.content, 1) if type(p) is not Text), default=0)
        turn.content[after:after] = _conditions(fields, context)
    if not turn.content:
        raise bad_record("the record has neither text nor media; fill it in or remove it")
    if not captions:
        context.notes.add("media without any text")
    sample.messages = [turn]
    if other := fields.get("file_rejected"):
        worse = Turn("document", [by_suffix(other, context, "video"), *text])
        sample.messages, sample.chosen, sample.rejected = [], [turn], [worse]


_LISTS = {"images", "videos", "audios"}
_MMC4_KEYS = ("matched_text_index", "image_base64", "image_name", "raw_url")
_OPENS = ("<image>", "<video>", "<audio>", "<sound>")


def _captions(value: Any) -> list[str]:
    if type(value) is str and value:
        return [value]
    items = value if isinstance(value, list) else [value]
    if items and isinstance(items[0], dict):
        raise bad_record(
            f"a caption is the object {brief(items[0])}; name its text with --column "
            "caption=KEY.INNER, and any [start, end] with --column timestamps=KEY.INNER"
        )
    texts = [text_of(text, "a caption") for text in items if text is not None]
    return [text for text in texts if text]


def _conditions(fields: Fields, context: ParseContext) -> list[AnyMedia]:
    media = []
    for key, (purpose, default) in _CONDITIONS.items():
        items = items_of(fields.get(key, ""))
        # For the source and the mask, a list is of frames.
        for item in [items] if len(items) > 1 and default == "video" else items:
            media.append(by_suffix(item, context, default))
            media[-1].purpose = purpose
    return media


def read_mmc4(fields: Fields, sample: Sample, context: ParseContext) -> None:
    """Each image goes before the sentence that it is matched to."""
    sentences, infos = structured(fields["text_list"]), structured(fields.get("image_info", []))
    if not (isinstance(sentences, list) and sentences and isinstance(infos, list)):
        raise bad_record("'text_list' must list sentences, and 'image_info' images; correct them")
    before: dict[int, list[Image]] = {}
    for info in infos:
        index = info.get("matched_text_index") if isinstance(info, dict) else None
        if type(index) is not int or not 0 <= index < len(sentences):
            raise bad_record(
                f"an image's 'matched_text_index' must be from 0 to {len(sentences) - 1}, "
                f"not {brief(index)}; correct it"
            )
        context.note_unused("image", info, _MMC4_KEYS)
        embedded, url = info.get("image_base64"), info.get("raw_url")
        value = {"bytes": embedded} if embedded else info.get("image_name") or url
        before.setdefault(index, []).append(context.media(Image, value))
        if isinstance(url, str):
            context.references[-1].url = url
    pieces = [
        piece
        for index, sentence in enumerate(sentences)
        for piece in (*before.get(index, ()), text_of(sentence, "a sentence"))
    ]
    sample.messages = [_page(pieces, " ")]


def read_interleaved(fields: Fields, sample: Sample, context: ParseContext) -> None:
    """OBELICS: two lists of one length, in which each place has a text or an image."""
    texts, images = structured(fields["texts"]), structured(fields.get("images", []))
    if isinstance(texts, list) and texts and all(isinstance(text, dict) for text in texts):
        read_messages({"messages": texts, "images": images}, sample, context)  # The Cauldron.
        return
    if not (isinstance(texts, list) and isinstance(images, list) and len(texts) == len(images)):
        raise bad_record("'texts' and 'images' must be lists of one length, with nulls in the gaps")
    pieces: list[Image | str] = []
    for text, image in zip(texts, images, strict=True):
        pieces += [context.media(Image, image)] if image else []
        pieces += [text_of(text, "an entry of 'texts'")] if text else []
    if not pieces:
        raise bad_record("'texts' and 'images' are empty; fill them in or remove the record")
    sample.messages = [_page(pieces, "\n\n")]


def _page(pieces: list[Image | str], joint: str) -> Turn:
    """The text after an image is a part of its own, which `--targets after-media` trains on."""
    parts: list[Part] = []
    for is_text, run in groupby(pieces, lambda piece: isinstance(piece, str)):
        items = list(run)
        if not is_text:
            parts += [piece for piece in items if not isinstance(piece, str)]
        elif parts and len(items) > 1:
            parts += [Text(str(items[0])), Text("".join(f"{joint}{text}" for text in items[1:]))]
        else:
            parts.append(Text(joint.join(map(str, items))))
    return Turn("document", parts)
