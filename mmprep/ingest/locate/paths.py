"""From a media path as the annotations spell it to where the file lies now."""

import os.path
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import unquote

from msgspec import Struct

from mmprep import storage
from mmprep.errors import BadSample, SettingsError
from mmprep.media.source import kaldi_waveform_size, range_checksum
from mmprep.sample import Audio, Media, Video
from mmprep.storage import is_remote

RedirectRule = tuple[str, str]
Awaited = Callable[[str, bool], bool]
"""Whether media is yet to be fetched to a path, given also whether that may be a folder."""

_FILE_URL = re.compile(r"(?i)file:(?://(?:localhost)?)?(?:/(?=[a-z]:))?")
_FULL = re.compile(r"/|[A-Za-z]:/|[A-Za-z][A-Za-z0-9+.-]+://")
_KALDI = re.compile(r"(.+):(\d{1,15})")
_VIDEO_FOLDERS = {"webvid": "videos", "activitynet": "train_val"}
"""A root whose name holds one of these also has its videos in that folder, as LongVU expects."""
_OBJECT_STORES = ("s3", "gs", "gcs", "az", "abfs", "abfss", "oss", "hdfs", "hf")
"""Schemes that --allow-remote lets annotations name. Their files are read where they lie."""


class MediaReference(Struct, gc=False):
    """Media that is yet to be found or stored."""

    media: Media
    data: bytes | None = None
    """The content, if the record holds it."""
    url: str | None = None
    """Where to download it if the file is missing."""
    by_base_name: bool = False
    """Whether its folders may be those of another machine."""
    searched: bool = False
    """Whether only --by-name found it."""


def portable(path: str) -> str:
    r"""Without a `file:` scheme, and with Windows' separators turned.

    >>> portable("file:///C:/My%20Data/a.jpg"), portable(r"train\a.jpg")
    ('C:/My Data/a.jpg', 'train/a.jpg')
    """
    if ":" in path and (scheme := _FILE_URL.match(path)):
        path = unquote(path[scheme.end() :])
    return path if "\\" not in path or is_remote(path) else path.replace("\\", "/")


def parse_redirect(rule: str, base: str) -> RedirectRule:
    """A relative NEW is the folder of that name in `base`, or else lies under the media root."""
    old, equals, new = rule.partition("=")
    if not equals or not (old or new):
        raise SettingsError(f"--redirect {rule!r} is not OLD=NEW, such as /old/images=/data/images")
    if is_remote(new) or (new and storage.is_folder(storage.join(base, new, ""))):
        new = storage.absolute(storage.join(base, new))
    return portable(old), new


def redirect(path: str, rules: Sequence[RedirectRule]) -> str:
    """Apply the longest rule that matches whole leading folders. An empty one matches any
    relative path.

    >>> rules = [("/old", "/a"), ("/old/coco/", "/b"), ("", "videos")]
    >>> [redirect(p, rules) for p in ("/old/x.jpg", "/old/coco/x.jpg", "/older/x.jpg", "x.mp4")]
    ['/a/x.jpg', '/b/x.jpg', '/older/x.jpg', 'videos/x.mp4']
    """
    best: tuple[int, str] | None = None
    for old, new in rules:
        for start in (0, 2) if path.startswith("./") else (0,):
            end = start + len(old)
            whole = old.endswith("/") or path[end : end + 1] in ("", "/")
            matches = (whole and path.startswith(old, start)) if old else not _FULL.match(path)
            if matches and (best is None or end > best[0]):
                best = end, new
    if best is None:
        return path
    rest = path[best[0] :].lstrip("/")
    return storage.join(best[1], rest) if rest else best[1]


def remote_locations(given: Iterable[str], allow_remote: bool) -> tuple[str, ...]:
    """The prefixes of the URLs that may be read: remote folders that the user has named."""
    folders = {storage.join(folder, "") for folder in given if is_remote(folder)}
    return (*sorted(folders), *(f"{scheme}://" for scheme in _OBJECT_STORES if allow_remote))


def index_names(roots: Sequence[str]) -> dict[str, list[str]]:
    """The folders that hold each name, of all files and folders under the roots."""
    folders: dict[str, list[str]] = {}
    for root in roots:
        for folder, inner, files in storage.walk(root):
            for name in (*inner, *files):
                folders.setdefault(name, []).append(folder)
    return folders


@dataclass(frozen=True)
class MediaLocator:
    roots: Sequence[str]
    rules: Sequence[RedirectRule] = ()
    check: bool = True
    names: Mapping[str, list[str]] = field(default_factory=dict)
    """With --by-name, the result of `index_names`."""
    locations: tuple[str, ...] = ()
    """The result of `remote_locations`."""
    awaited: Awaited | None = None
    sizes: dict[str, int] = field(default_factory=dict, init=False)
    """The sizes of the files that have been found, by path."""

    def is_foreign(self, path: str) -> bool:
        """Whether it is a URL outside the locations that the user has allowed."""
        return not storage.is_allowed(path, self.locations)

    @cached_property
    def _prefixes(self) -> list[str]:
        return [storage.join(root, "") for root in self.roots]

    @cached_property
    def _video_prefixes(self) -> list[str]:
        inner = [
            storage.join(root, folder, "")
            for root in self.roots
            for name, folder in _VIDEO_FOLDERS.items()
            if name in root.lower()
        ]
        return self._prefixes + inner

    def locate(self, reference: MediaReference) -> None:
        """Give the media its absolute path, or leave it a URL."""
        media = reference.media
        path = written = media.path
        if "\0" in path:
            raise BadSample("bad_record", f"the media path {path!r:.200} holds a NUL; correct it")
        entry = type(media) is Audio and ".ark:" in path and _KALDI.fullmatch(path)
        if entry and not self._exists(path, media):
            path, media.offset = entry[1], int(entry[2])
        path = portable(path)
        if self.rules:
            path = redirect(path, self.rules)
        prefixes = self._video_prefixes if type(media) is Video else self._prefixes
        if self.is_foreign(path):
            found = self._by_name(path.partition("?")[0], reference) or path
        elif (
            self.check
            or self.names
            or len(prefixes) > 1
            or reference.by_base_name
            or (type(media) is Video and "." not in path)
        ):
            found = self._search(path, written, prefixes, reference)
        else:
            found = path if path[:1] == "/" or is_remote(path) else prefixes[0] + path
        media.path = found
        if (
            media.offset is not None
            and not self.is_foreign(found)
            and (self.check or storage.file_size(found))
        ):
            if media.size is None and type(media) is Audio:
                media.size = kaldi_waveform_size(found, media.offset)
            with storage.open_media(found, media.offset, media.size) as file:
                if media.size and not media.digest and media.crc32 is None:
                    media.crc32 = range_checksum(file, 0, media.size)

    def _search(
        self, path: str, written: str, prefixes: list[str], reference: MediaReference
    ) -> str:
        def under_roots(path: str) -> list[str]:
            places = [path] if path[:1] == "/" or is_remote(path) else [p + path for p in prefixes]
            # Object storage takes `./` and `../` for parts of a name.
            return [storage.absolute(p) if "./" in p and is_remote(p) else p for p in places]

        places = under_roots(path)
        if reference.by_base_name:
            places = list(dict.fromkeys(places + under_roots(os.path.basename(path))))
        for place in places:
            if self._exists(place, reference.media):
                return place
        for other in _other_spellings(path, written, reference.media):
            for place in under_roots(other):
                if self._exists(place, reference.media):
                    return place
        if found := self._by_name(path, reference):
            return found
        if not self.check:
            return places[1 if reference.by_base_name and path[:1] == "/" and places[1:] else 0]
        as_text = ", or --no-placeholders if the tag is just text" if reference.by_base_name else ""
        raise BadSample(
            "missing_media",
            f"no file at {' or '.join(place[:500] for place in places)}; "
            f"restore it, or set --media-root or --redirect{as_text}",
        )

    def _by_name(self, path: str, reference: MediaReference) -> str | None:
        if not self.names:
            return None
        name = os.path.basename(path.rstrip("/"))
        places = (storage.join(folder, name) for folder in self.names.get(name, ()))
        found = [place for place in dict.fromkeys(places) if self._exists(place, reference.media)]
        reference.searched = True
        if len(found) > 1:
            raise BadSample(
                "missing_media",
                f"{len(found)} files are named {name}, such as {found[0]} and {found[1]}; say "
                "which one with --media-root or --redirect",
            )
        return found[0] if found else None

    def _exists(self, path: str, media: Media) -> bool:
        """Every look-up comes here, so that none asks for a URL that is not allowed."""
        if self.is_foreign(path):
            return False
        if self.awaited and self.awaited(path, type(media) is Video):
            return True
        if (size := storage.media_size(path)) is not None:
            self.sizes[path] = size
            return True
        return type(media) is Video and storage.is_folder(path)


def _other_spellings(path: str, written: str, media: Media) -> Iterator[str]:
    """A backslash can be part of a name, and macOS stores accents as characters of their own.

    Tables of captions often name a video by its id alone.
    """
    forms = (unicodedata.normalize(form, path) for form in ("NFC", "NFD"))
    others = [written] if "\\" in written else []
    if type(media) is Video and "." not in os.path.basename(path):
        others += [f"{path}.{suffix}" for suffix in ("mp4", "mkv", "webm", "avi", "mov")]
    return (other for other in dict.fromkeys([*others, path.strip(), *forms]) if other != path)
