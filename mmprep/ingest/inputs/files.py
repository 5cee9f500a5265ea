"""From what the user names (files, folders, globs, a pipe) to a list of files."""

import os.path
import re
import sys
from collections.abc import Collection, Sequence
from functools import cache
from typing import BinaryIO

from mmprep import storage
from mmprep.errors import SettingsError
from mmprep.format.manifest import MANIFEST
from mmprep.format.rejects import REJECTS
from mmprep.ingest.inputs.indexes import is_listing
from mmprep.ingest.inputs.splits import is_saved, saved_files
from mmprep.ingest.readers.containers import SUFFIXES, annotation_suffix
from mmprep.ingest.readers.kaldi import TRANSCRIPTS
from mmprep.ingest.readers.stream import FileStream
from mmprep.ingest.values import kind_of
from mmprep.jobs.folder import WORK

STDIN = "-"
WIDS_INDEX = "wids-meta.json"
_RANGE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")
_DESCRIPTIONS = re.compile(
    r"(?i)(dataset_(infos?|dict)|state)\.json|(readme|licen[cs]e|notice)(\.\w+)?|.*\.(md|py|ark)"
)
"""Files that come with a dataset and are not expected to hold records."""
_COMPANION = re.compile(r"(.*?)(_stats\.json|\.parquet|\.tar\.idx|\.count)")
_SHARDS = (".tar", ".tar.gz", ".tgz", ".pkl")


def is_pipe(name: str) -> bool:
    if name == STDIN or storage.is_remote(name):
        return name == STDIN
    return storage.exists(name) and storage.file_size(name) is None and not storage.is_folder(name)


def open_pipe(name: str) -> BinaryIO:
    if name == STDIN and sys.stdin.isatty():
        raise SettingsError("'-' reads annotations from a pipe, but none is connected")
    return sys.stdin.buffer if name == STDIN else open(name, "rb")


def expand(names: Sequence[str], splits: Sequence[str] = ()) -> tuple[list[str], list[str]]:
    """The files to read, in the order given and sorted within a folder, and those left out."""
    seen, files, left_out = set(), list[str](), list[str]()
    for name in names:
        path = name if name == STDIN else storage.absolute(name)
        if path in seen:
            raise SettingsError(f"{path} is named twice; to repeat data, give pack a weight")
        seen.add(path)
        files += [path] if is_pipe(path) else _matches(path, left_out, splits)
    for file in files:
        if os.fsencode(file).decode(errors="replace") != file:
            raise SettingsError(f"the path {file!a} is not UTF-8, or the locale is not; rename it")
    # Here and not within a folder, since a shell may have expanded `folder/*`.
    found = dict.fromkeys(files)
    lists = {os.path.dirname(file) for file in found if file.endswith(".scp")}
    packed = (file for file in found if file.endswith((".gz", ".zst")) and file not in seen)
    twins = {file for file in packed if file.rpartition(".")[0] in found}
    kept = [f for f in found if f not in twins and not _describes_another(f, found, lists)]
    left_out = [file for file in left_out if not _describes_another(file, found, lists)]
    return kept, [
        os.fsencode(file).decode(errors="replace") for file in (*left_out, *sorted(twins))
    ]


def _describes_another(file: str, files: Collection[str], scp_folders: Collection[str]) -> bool:
    """Whether it is a tar's index or statistics, or Kaldi's transcripts beside their list."""
    if os.path.basename(file) == TRANSCRIPTS:
        return os.path.dirname(file) in scp_folders
    if not (match := _COMPANION.fullmatch(file)):
        return False
    stem, ending = match.groups()
    scraped = ending != ".parquet" or storage.exists(f"{stem}_stats.json")
    return scraped and any(stem + shard in files for shard in _SHARDS)


def _matches(path: str, left_out: list[str], splits: Sequence[str]) -> list[str]:
    if storage.file_size(path) is not None:
        return [path]
    if storage.in_zip(path):
        raise SettingsError(
            f"{path} is not a file in a readable archive; name one by its full path"
        )
    if storage.is_folder(path):
        if files := _in_folder(path, left_out, splits):
            return files
        raise SettingsError(
            f"{path} holds no annotation file ({', '.join(f'.{s}' for s in SUFFIXES)}); name the "
            "files. Captions that lie beside their media, one file each, are read from a tar"
        )
    files, in_output = [], cache(is_output)
    if span := _RANGE.search(path):
        for number in range(int(span[1]), int(span[2]) + 1):
            numbered = path.replace(span[0], str(number).zfill(len(span[1])), 1)
            files += _matches(numbered, left_out, splits)
    for found in () if span else storage.glob(path):
        if storage.is_folder(found):
            files += _in_folder(found, left_out, splits)
        elif not in_output(os.path.dirname(found)):
            files.append(found)
    if not files:
        raise SettingsError(f"{path} is not a file, a folder or a glob that matches; correct it")
    return files


def is_output(folder: str) -> bool:
    """Whether the folder is an output of mmprep, perhaps of this very command."""
    work, *finished = (storage.join(folder, name) for name in (WORK, MANIFEST, REJECTS))
    return storage.exists(work) or all(map(storage.exists, finished))


def _in_folder(root: str, left_out: list[str], splits: Sequence[str]) -> list[str]:
    files: list[str] = []
    for folder, inner, names in storage.walk(root):
        if is_output(folder):
            inner.clear()
            continue
        if is_saved(names):
            inner.clear()
            chosen, others = saved_files(folder, splits)
            files += chosen
            left_out += others
            continue
        if WIDS_INDEX in names:
            inner.clear()
            names = [WIDS_INDEX]
        media = {name.rpartition(".")[0] for name in names if kind_of(name)}
        others = [name for name in names if not (kind_of(name) or _DESCRIPTIONS.fullmatch(name))]
        sidecars = {name for name in others if name.rpartition(".")[0] in media}
        for name in others:
            is_sidecar = name in sidecars and len(sidecars) > 1
            readable = annotation_suffix(name) in SUFFIXES and not is_sidecar
            (files if readable else left_out).append(storage.join(folder, name))
    # Beside real annotations, a text file lists classes or checksums rather than records.
    texts = {file for file in files if annotation_suffix(file) == "txt"}
    if len(texts) < len(files):
        strays = {
            file for file in texts if not is_listing(FileStream.of(file).as_text(None).head(4096))
        }
        left_out += sorted(strays)
        files = [file for file in files if file not in strays]
    return files
