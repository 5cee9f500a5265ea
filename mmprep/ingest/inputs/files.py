"""From what the user names (files, folders, globs, a pipe) to a list of files."""

import os.path
import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import filterfalse
from typing import BinaryIO, Self

from mmprep import storage
from mmprep.errors import SettingsError
from mmprep.format.manifest import MANIFEST
from mmprep.format.rejects import REJECTS
from mmprep.ingest.inputs import captions
from mmprep.ingest.inputs.captions import CaptionedMedia
from mmprep.ingest.inputs.indexes import is_listing
from mmprep.ingest.inputs.splits import is_saved, saved_files
from mmprep.ingest.readers import kaldi
from mmprep.ingest.readers.containers import SUFFIXES, annotation_suffix
from mmprep.ingest.readers.excel import WORKBOOKS
from mmprep.ingest.readers.stream import FileStream
from mmprep.ingest.settings import IngestSettings
from mmprep.ingest.values import kind_of, suffix_of
from mmprep.jobs.folder import WORK

STDIN = "-"
WIDS_INDEX = "wids-meta.json"
_RANGE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")
_DESCRIPTIONS = re.compile(
    r"(?i)(dataset_(infos?|dict)|state)\.json|(readme|licen[cs]e|notice)(\.\w+)?|.*\.(md|py|ark)"
)
"""Files that come with a dataset and are not expected to hold records."""
_COMPANION = re.compile(r"(.*?)(_stats\.json|\.parquet|\.tar\.idx|\.count)")
_FOR_JOBS = re.compile(r"(.*)/split\d+(utt)?/\d+")
"""Where Kaldi keeps copies of a data folder's parts, for parallel jobs."""
_SHARDS = (".tar", ".tar.gz", ".tgz", ".pkl")


def is_pipe(name: str) -> bool:
    if name == STDIN or storage.is_remote(name):
        return name == STDIN
    return storage.exists(name) and storage.file_size(name) is None and not storage.is_folder(name)


def open_pipe(name: str) -> BinaryIO:
    if name == STDIN and sys.stdin.isatty():
        raise SettingsError("'-' reads annotations from a pipe, but none is connected")
    return sys.stdin.buffer if name == STDIN else open(name, "rb")


@dataclass
class FileSearch:
    settings: IngestSettings
    files: list[str] = field(default_factory=list)
    """In the order given, and sorted within a folder."""
    captioned: dict[str, CaptionedMedia] = field(default_factory=dict)
    """The entries of `files` that stand for media with caption files."""
    left_out: list[str] = field(default_factory=list)
    _walked: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, names: Sequence[str], settings: IngestSettings) -> Self:
        search, seen, files = cls(settings), set[str](), list[str]()
        for name in names:
            path = name if name == STDIN else storage.absolute(name)
            if path in seen:
                raise SettingsError(f"{path} is named twice; to repeat data, give pack a weight")
            seen.add(path)
            files += [path] if is_pipe(path) else search._matches(path)
        for file in files:
            if os.fsencode(file).decode(errors="replace") != file:
                raise SettingsError(
                    f"the path {file!a} is not UTF-8, or the locale is not; rename it"
                )
        # Here and not within a folder, since a shell may have expanded `folder/*`.
        found = dict.fromkeys(files)
        packed = (file for file in found if file.endswith((".gz", ".zst")) and file not in seen)
        twins = {file for file in packed if file.rpartition(".")[0] in found}
        describes = _describer(found)
        search.files = [file for file in found if file not in twins and not describes(file)]
        search._pair_named()
        left_out = [*filterfalse(describes, search.left_out), *sorted(twins)]
        search.left_out = [os.fsencode(file).decode(errors="replace") for file in left_out]
        return search

    def _add(self, media: CaptionedMedia) -> str:
        self.captioned.setdefault(name := storage.join(media.root, "*"), media)
        self.left_out += media.unread
        return name

    def _pair_named(self) -> None:
        named = [
            file
            for file in self.files
            if file not in self._walked
            and (kind_of(file) or captions.is_caption(file))
            and not (file.startswith("http") or storage.in_zip(file) or is_pipe(file))
        ]
        if self.settings.format == "text" or not (media := captions.among(named)):
            return
        taken = media.paths()
        name = self._add(media)
        self.files = list(dict.fromkeys(name if file in taken else file for file in self.files))

    def _matches(self, path: str) -> list[str]:
        if storage.file_size(path) is not None:
            return [path]
        if storage.in_zip(path):
            raise SettingsError(
                f"{path} is not a file in a readable archive; name one by its full path"
            )
        if storage.is_folder(path):
            if files := self._in_folder(path):
                return files
            raise SettingsError(
                f"{path} holds no annotation file ({', '.join(f'.{s}' for s in SUFFIXES)}), and no "
                "media with caption files beside it; name the files"
            )
        files, in_output = [], cache(is_output)
        if span := _RANGE.search(path):
            for number in range(int(span[1]), int(span[2]) + 1):
                files += self._matches(path.replace(span[0], str(number).zfill(len(span[1])), 1))
        for found in () if span else storage.glob(path):
            if storage.is_folder(found):
                files += self._in_folder(found)
            elif not in_output(os.path.dirname(found)):
                files.append(found)
        if not files:
            raise SettingsError(
                f"{path} is not a file, a folder or a glob that matches; correct it"
            )
        return files

    def _in_folder(self, root: str) -> list[str]:
        """Its annotation files. Without any: its captioned media, its texts or its workbooks."""
        files, others = list[str](), list[str]()
        for folder, names in _folders(root):
            if is_saved(names):
                chosen, unchosen = saved_files(folder, self.settings.split)
                files += chosen
                self.left_out += unchosen
                continue
            readable, unreadable = _annotations_in(folder, names)
            files += readable
            others += unreadable
        describes = _describer(set(files))
        # Beside real annotations, a text file lists classes or checksums rather than records.
        texts = {file for file in files if annotation_suffix(file) == "txt"}
        if any(file not in texts and not describes(file) for file in files):
            strays = {file for file in texts if not _is_listing(file)}
            files, others = [f for f in files if f not in strays], [*others, *sorted(strays)]
        elif media := self._captioned(root, texts):
            taken = media.paths()
            files, others = [self._add(media)], [file for file in others if file not in taken]
        elif not files:
            files, others = [*filter(is_workbook, others)], [*filterfalse(is_workbook, others)]
        self.left_out += others
        self._walked.update(files)
        return files

    def _captioned(self, root: str, texts: Collection[str]) -> CaptionedMedia | None:
        if self.settings.format == "text" or (len(texts) == 1 and any(map(_is_listing, texts))):
            return None
        return captions.in_folder(root, dict(_folders(root)), self.settings)


def _is_listing(file: str) -> bool:
    return is_listing(FileStream.of(file).as_text(None).head(4096))


def is_workbook(path: str) -> bool:
    """While one is open, Excel keeps a lock file named `~$NAME` beside it."""
    return annotation_suffix(path) in WORKBOOKS and not os.path.basename(path).startswith("~$")


def _describer(files: Collection[str]) -> Callable[[str], bool]:
    """The test for a shard's index or statistics, and for Kaldi's tables beside their list."""
    lists = {os.path.dirname(file) for file in files if file.endswith(".scp")}

    def describes(file: str) -> bool:
        folder, name = os.path.split(file)
        if folder in lists and (kaldi.TABLES.fullmatch(name) or name in kaldi.FEATURES):
            return name not in kaldi.FEATURES or storage.join(folder, kaldi.SOUNDS) in files
        if lists and (copy := _FOR_JOBS.fullmatch(folder)) and copy[1] in lists:
            return True
        if not (match := _COMPANION.fullmatch(file)):
            return False
        stem, ending = match.groups()
        if ending == ".parquet" and not storage.exists(f"{stem}_stats.json"):
            return False
        if any(stem + shard in files for shard in _SHARDS):
            return True
        # img2dataset also writes a numbered shard as a folder, or into the Parquet file itself.
        in_table = ending == "_stats.json" and f"{stem}.parquet" in files
        return os.path.basename(stem).isdecimal() and (in_table or storage.is_folder(stem))

    return describes


def is_output(folder: str) -> bool:
    """Whether the folder is an output of mmprep, perhaps of this very command."""
    work, *finished = (storage.join(folder, name) for name in (WORK, MANIFEST, REJECTS))
    return storage.exists(work) or all(map(storage.exists, finished))


def _folders(root: str) -> Iterator[tuple[str, list[str]]]:
    """Each folder to search, and the names in it that count."""
    for folder, inner, names in storage.walk(root):
        if is_output(folder):
            inner.clear()
            continue
        if is_saved(names) or WIDS_INDEX in names:
            inner.clear()
            yield folder, names if is_saved(names) else [WIDS_INDEX]
            continue
        yield folder, [name for name in names if not _DESCRIPTIONS.fullmatch(name)]


def _annotations_in(folder: str, names: Sequence[str]) -> tuple[list[str], list[str]]:
    """Of the files that are no media, those that may hold annotations, and the others."""
    media = {stem for name in names if kind_of(name) for stem in (name, name.rpartition(".")[0])}
    others = [name for name in names if not kind_of(name)]
    sidecars = {name for name in others if name.rpartition(".")[0] in media}
    if len(sidecars) == 1:  # It may as well list a video's records.
        (path,) = (storage.join(folder, name) for name in sidecars)
        if suffix_of(path) != "json" or not captions.describes_media_beside(path):
            sidecars.clear()
    found: tuple[list[str], list[str]] = [], []
    for name in others:
        readable = annotation_suffix(name) in SUFFIXES and name not in sidecars
        found[not readable].append(storage.join(folder, name))
    return found
