"""The state of parsing one record: its notes, and the media that it names or embeds."""

from collections.abc import Collection
from typing import Any, TypeVar

from mmprep.ingest.locate.embedded import (
    BASE64_MEDIA,
    embedded_bytes,
    from_base64,
    wav_bytes,
)
from mmprep.ingest.locate.paths import MediaReference
from mmprep.ingest.values import TarMedia, bad_record, brief, kind_of
from mmprep.sample import Media

M = TypeVar("M", bound=Media)

_HOLDERS = ("bytes", "path", "url")
_RANGE = ("type", "offset", "size", "digest")


class ParseContext:
    """What a dialect finds in a record besides the sample."""

    __slots__ = ("asked", "box_layout", "box_units", "notes", "placeholders", "references")

    def __init__(
        self, placeholders: bool = True, box_units: str | None = None, box_layout: str | None = None
    ) -> None:
        self.placeholders, self.box_units, self.box_layout = placeholders, box_units, box_layout
        self.asked: list[Any] | None = None
        """With a pool of prompts, the values that any of them shows."""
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
                return kind(value.tar, value.offset, value.size)
            media, data = kind(), value.data
        elif isinstance(value, dict) and value.get("array") and not value.get("bytes"):
            media, data = kind(), wav_bytes(value)
        elif isinstance(value, dict) and (key := next(filter(value.get, _HOLDERS), None)):
            self.note_unused("media", value, _HOLDERS + _RANGE)
            held = (
                from_base64(value[key])
                if key == "bytes" and isinstance(value[key], str)
                else value[key]
            )
            if isinstance(held, dict):
                raise bad_record(f"cannot read the media {brief(value)}; give its path or bytes")
            return self.media(kind, held)
        else:
            raise bad_record(
                f"{kind.kind} media must be a path, a URL or bytes, not {brief(value)}"
            )
        self.references.append(MediaReference(media, data))
        return media

    def note_unused(self, what: str, fields: dict[str, Any], used: Collection[str] = ()) -> None:
        unused = (key for key, value in fields.items() if value is not None and key not in used)
        self.notes.update(f"unused {what} field {brief(key)}" for key in unused)
