"""Media with caption files beside it: `a.jpg` and `a.txt`, `a.json` or `a.jpg.txt`.

They are read once, before the workers start, so that an edited caption changes the input's digest.
"""

import os.path
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mmprep import storage
from mmprep.errors import BadSample, SettingsError
from mmprep.ingest.fields import FIELD_OF, MEDIA_FIELDS, TEXT_FIELDS
from mmprep.ingest.readers.base import value_or_error
from mmprep.ingest.readers.json_files import parse_json
from mmprep.ingest.readers.members import CAPTIONS, RecordFiles, stems_of
from mmprep.ingest.readers.stream import FileStream
from mmprep.ingest.settings import IngestSettings
from mmprep.ingest.values import KINDS, bad_record, decode_text, kind_of, suffix_of
from mmprep.query.lookup import plain_key

Listing = Mapping[str, Sequence[str]]
"""The names of the files in each folder."""

_YOLO = re.compile(r"(\d+( +[\d.e-]+){4,}\s*)")


@dataclass
class CaptionedItem:
    key: str
    """The path of its media, without the suffix."""
    files: dict[str, str] = field(default_factory=dict)
    """Their paths, by the rest of their names."""
    line: bytes | None = None
    """Its caption, if that is a line of a file that serves the whole folder."""
    fault: str | None = None

    @property
    def captioned(self) -> bool:
        return self.line is not None or any(not kind_of(f".{name}") for name in self.files)


@dataclass
class CaptionedMedia:
    root: str
    items: list[CaptionedItem]
    unread: list[str]
    """Caption files without media, and the media of folders in which none has a caption."""

    def paths(self) -> set[str]:
        return {*self.unread, *(path for item in self.items for path in item.files.values())}

    def records(self, encoding: str | None) -> Iterator[Any]:
        def read(item: CaptionedItem) -> Any:
            try:
                return _record(item, self.root, encoding)
            except BadSample as error:
                return BadSample(error.reason, f"{', '.join(item.files.values())}: {error}")

        return storage.each(read, self.items, self.root)


def is_caption(name: str) -> bool:
    return suffix_of(name) in (*CAPTIONS, "json")


def describes_media_beside(path: str) -> bool:
    """Whether a JSON file is one record that has text, and names no media of its own."""
    record = value_or_error(parse_json, FileStream.of(path).as_text(None).head())
    fields = {FIELD_OF.get(plain_key(key)) for key in record} if isinstance(record, dict) else set()
    return not fields.isdisjoint(TEXT_FIELDS) and fields.isdisjoint((*MEDIA_FIELDS, "file"))


def in_folder(root: str, listing: Listing, settings: IngestSettings) -> CaptionedMedia | None:
    """None if most of its text files are no captions."""
    folders, loose = {}, []
    for folder, names in listing.items():
        folders[folder], others = items_in(folder, names)
        loose += [path for path in others if not _lists_transcripts(path, folders[folder])]
    paired = sum(item.captioned for items in folders.values() for item in items)
    if len(loose) > paired:
        return _by_name(root, folders, loose, settings)
    items, unread = [], loose
    for found in folders.values():
        if any(item.captioned for item in found):
            items += found
        else:
            unread += (path for item in found for path in item.files.values())
    return CaptionedMedia(root, items, unread) if items else None


def among(files: Collection[str]) -> CaptionedMedia | None:
    """Of files that were named one by one: the media, or the caption files of media."""
    named = {file for file in files if kind_of(file)}
    texts = {file for file in files if suffix_of(file) in CAPTIONS}
    jsons = [file for file in files if suffix_of(file) == "json"]
    sidecars = set(jsons if len(jsons) > 1 and describes_media_beside(jsons[0]) else ())
    if not (named or sidecars or len(texts) > 1):
        return None
    folders = dict.fromkeys(os.path.dirname(f) for f in files if kind_of(f) or is_caption(f))
    items, lists = list[CaptionedItem](), set[str]()
    for folder in folders:
        found, others = items_in(folder, storage.names_in(folder))
        lists.update(path for path in others if _lists_transcripts(path, found))
        items += found
    beside = {path for item in items for path in item.files.values()}
    unread = set[str]()
    for captions in (texts, sidecars):
        paired = captions & (beside | lists)
        if named or len(paired) >= max(2, len(captions) / 2):
            named, unread = named | paired, unread | captions - paired
    items = [item for item in items if not named.isdisjoint(item.files.values())]
    if not any(item.captioned for item in items):
        return None
    shared = os.path.commonprefix([item.key for item in items])  # noqa: RUF071  It may be a URL.
    return CaptionedMedia(os.path.dirname(shared), items, sorted(unread))


def items_in(folder: str, names: Iterable[str]) -> tuple[list[CaptionedItem], list[str]]:
    """A folder's media with its caption files, and the text files that belong to none."""
    items, loose, prefix = dict[str, CaptionedItem](), list[str](), storage.join(folder, "")
    names = [name for name in names if name[0] != "."]
    for name in filter(kind_of, names):
        stem, _, suffix = name.rpartition(".")
        item = items.setdefault(stem, CaptionedItem(prefix + stem))
        if item.files.setdefault(suffix.lower(), prefix + name) != prefix + name:
            item.fault = f"{name} differs from it only in letter case; rename one"
    for name in filter(is_caption, names):
        whole, _, suffix = name.rpartition(".")
        if not (stem := next(filter(items.__contains__, stems_of(name)), "")):
            loose += [prefix + name] * (suffix.lower() != "json")
            continue
        item, rest = items[stem], name[len(stem) + 1 :].lower()
        if item.files.get(media := suffix_of(whole)) == prefix + whole:  # `a.jpg.txt`
            if sum(other in KINDS for other in item.files) > 1:
                item = items[whole] = CaptionedItem(prefix + whole, {media: item.files.pop(media)})
            rest = rest if suffix.lower() in item.files else suffix.lower()
        item.files[rest] = prefix + name
    return sorted(items.values(), key=lambda item: item.key), loose


def _lists_transcripts(path: str, items: list[CaptionedItem]) -> bool:
    """As in LibriSpeech, a line of a name and a text for each sound. The items get their lines."""
    if not items or not path.endswith(".trans.txt"):
        return False
    by_name = {os.path.basename(item.key).encode(): item for item in items}
    for line in filter(bytes.strip, FileStream.of(path).as_text(None).whole().splitlines()):
        name, *text = line.split(maxsplit=1)
        if (item := by_name.get(name)) is None or item.line is not None:
            fault = f"{name.decode(errors='replace')!r:.80} is listed twice, or names no file there"
            items.append(item := CaptionedItem(path, fault=f"{fault}; correct its line"))
        item.files["list"], item.line = path, b"".join(text)
    return True


def _by_name(
    root: str, folders: dict[str, list[CaptionedItem]], loose: list[str], settings: IngestSettings
) -> CaptionedMedia | None:
    """As in `images/a.jpg` and `captions/a.txt`. Names may also agree by chance."""
    for top in settings.media_root if len(loose) > 1 else ():
        for folder, _, names in storage.walk(top):
            folders.setdefault(folder, items_in(folder, names)[0])
    items = [item for found in folders.values() for item in found]
    by_name: dict[str, list[CaptionedItem]] = {}
    for item in (item for item in items if not item.captioned):
        by_name.setdefault(os.path.basename(item.key), []).append(item)
    matches = {path: by_name.get(os.path.basename(path).rpartition(".")[0]) for path in loose}
    if len(paired := [path for path in loose if matches[path]]) < max(2, len(loose) / 2):
        return None
    if not settings.by_name:
        media = next(iter((matches[paired[0]] or [])[0].files.values()))
        raise SettingsError(
            f"{len(paired):,} text files are named like media in another folder, as {paired[0]} is "
            f"like {media}; add --by-name if they are its captions, or --format text if each of "
            "their lines is a text"
        )
    for path in paired:
        for item in (same := matches[path] or []):
            if len(same) > 1 or suffix_of(path) in item.files:
                item.fault = "other files have this name too; give each split's folders a run"
            item.files[suffix_of(path)] = path
    unread = [path for path in loose if not matches[path]]
    unread += (path for item in items if not item.captioned for path in item.files.values())
    return CaptionedMedia(root, [item for item in items if item.captioned], unread)


def _record(item: CaptionedItem, root: str, encoding: str | None) -> dict[str, Any]:
    if item.fault:
        raise bad_record(item.fault)
    if not item.captioned:
        raise bad_record("it has no caption file; add one, or move it out of the folder")
    kinds = [KINDS[name] for name in item.files if name in KINDS]
    if len(set(kinds)) < len(kinds):
        raise bad_record("two files of one kind share a caption file; rename or remove one")
    paths = {name: path for name, path in item.files.items() if name != "list"}
    record = RecordFiles(
        item.key,
        paths,
        lambda name: storage.file_size(paths[name]) or 0,
        lambda name: _content(paths[name]),
        paths.__getitem__,
    ).record(encoding)
    if item.line is not None:
        record["caption"] = decode_text(item.line).strip()
    caption = record.get("caption")
    if isinstance(caption, str) and caption and all(map(_YOLO.fullmatch, caption.splitlines())):
        raise bad_record("the text holds YOLO's labels, not a caption; convert them to COCO")
    if "id" not in map(plain_key, record):
        record["id"] = item.key.removeprefix(storage.join(root, ""))
    return record


def _content(path: str) -> bytes:
    try:
        return storage.read(path)
    except (FileNotFoundError, PermissionError) as error:
        raise bad_record(
            f"the caption file cannot be read ({error.strerror}); restore it"
        ) from None
