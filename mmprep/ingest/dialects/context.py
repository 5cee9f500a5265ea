"""The state of parsing one record: its notes, and the media that it names or embeds."""

import posixpath
from collections.abc import Collection
from typing import Any, TypeVar

from mmprep.ingest.dialects.selection import SELECTING_KEYS, select
from mmprep.ingest.dialects.unread import refusal_inside
from mmprep.ingest.locate.embedded import (
    BASE64_MEDIA,
    embedded_bytes,
    from_base64,
    wav_bytes,
)
from mmprep.ingest.locate.paths import MediaReference, portable
from mmprep.ingest.values import TarMedia, bad_record, brief, is_missing, kind_of
from mmprep.query.lookup import plain_key
from mmprep.sample import Audio, Media, Video

M = TypeVar("M", bound=Media)

_HOLDERS = ("bytes", "path", "url")
_HOLD = (*_HOLDERS, "array", "sampling_rate")
_DESCRIBE = ("type", "size", "digest")
_NONE = frozenset[str]()


class ParseContext:
    """What a dialect finds in a record besides the sample."""

    __slots__ = (
        "asked",
        "box_layout",
        "box_units",
        "ignored",
        "notes",
        "placeholders",
        "references",
    )

    def __init__(
        self, placeholders: bool = True, box_units: str | None = None, box_layout: str | None = None
    ) -> None:
        self.placeholders, self.box_units, self.box_layout = placeholders, box_units, box_layout
        self.asked: list[Any] | None = None
        """With a pool of prompts, the values that any of them shows."""
        self.ignored = _NONE
        """The keys of --ignore, in their plain form."""
        self.notes: set[str] = set()
        self.references: list[MediaReference] = []

    def media(self, kind: type[M], value: Any) -> M:
        """From a path, a URL, a data URL, base64, bytes, or Hugging Face's {bytes, path}."""
        data = None
        if type(value) is str and value.strip():
            media = kind(value)
            if "." not in value or value.startswith("data:"):
                data = embedded_bytes(value)
        elif isinstance(value, bytes):
            # Pickles and Parquet files also hold paths and base64 as bytes.
            head = value[:1024].decode("latin-1")
            if value.isascii() and (
                BASE64_MEDIA.match(head) or (head.isprintable() and kind_of(head))
            ):
                return self.media(kind, value.decode())
            media, data = kind(), value
        elif isinstance(value, TarMedia):
            if value.data is None:
                return kind(value.tar, value.offset, value.size, crc32=value.crc32)
            media, data = kind(), value.data
        elif isinstance(value, dict) and value.get("array") and not value.get("bytes"):
            self.references.append(MediaReference(media := kind(), wav_bytes(value)))
            return self._selected(media, value)
        elif isinstance(value, dict) and (key := next(filter(value.get, _HOLDERS), None)):
            held = (
                from_base64(value[key])
                if key == "bytes" and isinstance(value[key], str)
                else value[key]
            )
            if isinstance(held, dict):
                raise bad_record(f"cannot read the media {brief(value)}; give its path or bytes")
            return self._selected(self.media(kind, held), value)
        else:
            raise bad_record(
                f"{kind.kind} media must be a path, a URL or bytes, not {brief(value)}"
            )
        self.references.append(MediaReference(media, data))
        return media

    def _selected(self, media: M, value: dict[str, Any]) -> M:
        if fields := {k: v for k, v in value.items() if v is not None and k not in _HOLD}:
            self.drop_ignored(fields, SELECTING_KEYS)
            select(media, fields)
            self.note_unused("media", fields, _DESCRIBE)
            if isinstance(media, Video | Audio):
                self.require_harmless("timed media", fields)
        return media

    def embedded(self, media: Media) -> bytes | None:
        """Its content, if the record holds that."""
        return next((ref.data for ref in self.references if ref.media is media), None)

    def identity(self, media: Media) -> object:
        """Equal for two mentions of one file in the record."""
        files = getattr(media, "frames", None) or getattr(media, "channels", None) or [media]
        return [
            self.embedded(file) or (posixpath.normpath(portable(file.path)), file.offset)
            for file in files
        ]

    def has_timed_media(self) -> bool:
        return any(isinstance(reference.media, Video | Audio) for reference in self.references)

    def drop_ignored(self, fields: dict[str, Any], optional: Collection[str]) -> None:
        """Of the `optional` keys of a turn or a part, remove those that --ignore names."""
        for key in self.ignored:
            if key in optional and fields.pop(key, None) is not None:
                self.notes.add(f"{key!r} of a turn or a part, ignored")

    def note_unused(self, what: str, fields: dict[str, Any], used: Collection[str] = ()) -> None:
        """Count the keys of a turn, a part or the like that are dropped, if they may be."""
        if unused := {k: v for k, v in fields.items() if k not in used and not is_missing(v)}:
            self.require_harmless(what, unused)
            self.notes.update(f"unused {what.split()[-1]} field {brief(key)}" for key in unused)

    def require_harmless(self, what: str, unused: dict[str, Any]) -> None:
        for key, value in unused.items():
            refusal = refusal_inside(what, key, value)
            if refusal and plain_key(key) not in self.ignored and not is_missing(value):
                raise refusal
