"""Turning the caller's paths, Hub datasets or Python records into files that workers can read."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, groupby, islice
from typing import IO, Any

from mmprep import storage
from mmprep.errors import BadSample, SettingsError
from mmprep.ingest.inputs import captions, hub
from mmprep.ingest.inputs.files import FileSearch, is_output, is_pipe, is_workbook, open_pipe
from mmprep.ingest.inputs.indexes import FileLocation
from mmprep.ingest.inputs.objects import rows_in, storable
from mmprep.ingest.inputs.splits import (
    CARD,
    choose_splits,
    configs_in,
    data_files,
    held_out_among,
    is_saved,
)
from mmprep.ingest.locate.paths import Awaited
from mmprep.ingest.readers.containers import annotation_suffix
from mmprep.ingest.readers.spooled import write_records
from mmprep.ingest.settings import IngestSettings
from mmprep.ingest.values import kind_of, suffix_of
from mmprep.settings import Inapplicable

Given = str | os.PathLike[str] | Iterable[Any]
"""A file, folder, glob or Hub dataset, several of those, or the records themselves."""
RECORDS = "<records>"
"""The source of records that came from Python."""
_RECORD_FILES = ("json", "jsonl", "ndjson", "csv", "tsv", "parquet", "arrow")


@dataclass
class InputFiles:
    """The files to read. Temporary copies of pipes and records are removed with this object."""

    files: dict[str, FileLocation]
    """By the name that records' origins give."""
    notes: dict[str, int]
    unfetched: list[hub.HubMedia] = field(default_factory=list)

    @classmethod
    def of(cls, given: Given, settings: IngestSettings) -> "InputFiles":
        inputs = cls({}, {})
        splits = settings.split
        if isinstance(given, Mapping):
            if any(isinstance(value, str | Mapping) for value in given.values()) or not given:
                raise SettingsError("give a list of records, or a DatasetDict, not one record")
            chosen = choose_splits([str(key) for key in given], splits, "the dataset")
            given, splits = chain.from_iterable([rows_in(given[split]) for split in chosen]), ()
        rows = iter([given]) if isinstance(given, str | os.PathLike) else rows_in(given)
        first = list(islice(rows, 1))
        if first and isinstance(first[0], str | os.PathLike):
            inputs._add_named([os.fspath(name) for name in chain(first, rows)], settings)
            return inputs
        settings.replace(split=splits).refuse(inapplicable_to([]))
        # An iterable may have no end, so what lies beyond the limit is not even counted.
        most = None if settings.fraction else settings.limit
        with inputs._copy(RECORDS, storage.absolute(""), settings) as file:
            write_records(map(storable, islice(chain(first, rows), most)), file)
        return inputs

    def fetch_all(self) -> None:
        for media in self.unfetched:
            media.snapshot.fetch(media.files)
        self.unfetched = []

    def fetch_named(self, locate: Callable[[Awaited], None]) -> None:
        """Only the media that `locate` asks for."""
        wanted: list[set[str]] = [set() for _ in self.unfetched]

        def awaited(path: str, is_video: bool) -> bool:
            found = [media.at(path, is_video) for media in self.unfetched]
            for files, more in zip(wanted, found, strict=True):
                files.update(more)
            return any(found)

        if self.unfetched:
            locate(awaited)
        for media, files in zip(self.unfetched, wanted, strict=True):
            media.snapshot.fetch(sorted(files))

    @contextmanager
    def _copy(self, name: str, folder: str, settings: IngestSettings) -> Iterator[IO[bytes]]:
        with tempfile.NamedTemporaryFile(prefix="mmprep-", delete=False) as file:
            weakref.finalize(self, storage.remove, file.name)
            self.files[name] = FileLocation(file.name, folder, settings.media_root or (folder,))
            yield file

    def _add_named(self, names: Sequence[str], settings: IngestSettings) -> None:
        if settings.revision or settings.subset or settings.split:
            settings.refuse(inapplicable_to(names))
        for on_hub, group in groupby(names, hub.is_dataset):
            if on_hub:
                for name in group:
                    self._add_dataset(hub.HubSnapshot.of(name, settings.revision), settings)
            else:
                self._add_files(list(group), settings)

    def _note(self, what: str, files: Sequence[str]) -> None:
        if files:
            self.notes[f"file(s) {what}, such as {files[0]}"] = len(files)

    def _add_files(self, names: Sequence[str], settings: IngestSettings) -> None:
        selected = [_selected(name, settings) for name in names]
        search = FileSearch.of([file for chosen, _ in selected for file in chosen], settings)
        self._note("not read", [f for _, unread in selected for f in unread] + search.left_out)
        if not (settings.subset or settings.split):
            keys = [f"{item.key}." for media in search.captioned.values() for item in media.items]
            held_out = held_out_among(search.files) or held_out_among(keys)
            self._note("named as validation or test data, yet read too", held_out)
        for name in search.files:
            if media := search.captioned.get(name):
                self._add_captioned(name, media, settings)
            elif is_pipe(name):
                with self._copy(name, storage.absolute(""), settings) as file:
                    shutil.copyfileobj(open_pipe(name), file)
            elif storage.in_zip(name):
                with (
                    self._copy(name, os.path.dirname(name), settings) as file,
                    _member(name) as member,
                ):
                    shutil.copyfileobj(member, file)
            else:
                folder = os.path.dirname(name)
                self.files[name] = FileLocation(name, folder, settings.media_root or (folder,))

    def _add_captioned(
        self, name: str, media: captions.CaptionedMedia, settings: IngestSettings
    ) -> None:
        with self._copy(name, media.root, settings) as file:
            write_records(media.records(settings.encoding), file)

    def _add_dataset(self, snapshot: hub.HubSnapshot, settings: IngestSettings) -> None:
        files: Sequence[str]
        files, unread = snapshot.annotations(settings)
        self._note(f"of {snapshot.repository} not read", unread)
        if settings.limit and not settings.fraction:
            listed, files = len(files), snapshot.first_files(files, settings.limit)
            if listed > len(files):
                note = f"file(s) of {snapshot.repository} beyond --limit, not fetched or counted"
                self.notes[note] = listed - len(files)
        snapshot.fetch_tables_beside(files)
        paths = dict(zip(files, snapshot.fetch(files), strict=True))
        top = os.path.normpath(paths[files[0]].removesuffix(files[0]))
        rooted = [snapshot.media_root(root, top) for root in settings.media_root]
        roots = tuple(root for root, _ in rooted)
        beside = {f for _, under in rooted for f in under} or set(
            () if roots else snapshot.media_beside(files)
        )
        loose = set(filter(kind_of, beside)) if _name_their_media(paths.values()) else set()
        snapshot.fetch(sorted(beside - loose))
        if loose:
            self.unfetched.append(hub.HubMedia(snapshot, top, sorted(loose)))
        if settings.format != "text" and (media := captions.among(list(paths.values()))):
            self._add_captioned(snapshot.url("*"), media, settings)
            self._note(f"of {snapshot.repository} without media, not read", media.unread)
            taken = media.paths()
            paths = {file: path for file, path in paths.items() if path not in taken}
        for file, path in paths.items():
            folder = os.path.dirname(path)
            file_roots = roots or tuple(dict.fromkeys((folder, top)))
            self.files[snapshot.url(file)] = FileLocation(path, folder, file_roots)


def _name_their_media(paths: Collection[str]) -> bool:
    """Unlike caption files, which are paired with the media that is found beside them."""
    jsons = [path for path in paths if suffix_of(path) == "json"]
    if jsons[1:] and captions.describes_media_beside(jsons[0]):
        return False
    return all(annotation_suffix(path) in _RECORD_FILES for path in paths)


def _member(name: str) -> IO[bytes]:
    try:
        return storage.open_media(name)
    except BadSample as error:
        raise SettingsError(error.message) from None


def _selected(name: str, settings: IngestSettings) -> tuple[list[str], list[str]]:
    """With --subset or --split, a folder is a copy of a repository, and gives its `data_files`."""
    root = storage.absolute(name)
    if not ((settings.subset or settings.split) and storage.is_folder(root)):
        return [name], []
    if is_saved(storage.names_in(root)):
        return [name], []
    files = list[str]()
    for folder, inner, names in storage.walk(root):
        if is_output(folder):
            inner.clear()
        else:
            files += (storage.join(folder, n).removeprefix(storage.join(root, "")) for n in names)
    configs = configs_in(storage.read(storage.join(root, CARD)), name) if CARD in files else {}
    chosen, unread = data_files(name, files, configs, settings.subset, settings.split)
    return [storage.join(root, file) for file in chosen], unread


def inapplicable_to(names: Sequence[str]) -> Inapplicable:
    """Those of --revision, --subset and --split that these inputs have no use for."""
    paths = [storage.absolute(name) for name in names if not hub.is_dataset(name)]
    folders, unused = list(filter(storage.is_folder, paths)), list[str]()
    if len(paths) == len(names):
        unused += ["revision"] if folders else ["revision", "subset", "split"]
    if any(map(is_workbook, paths)):  # --subset chooses among a workbook's sheets.
        unused = [name for name in unused if name != "subset"]
    if any(is_saved(storage.names_in(folder)) for folder in folders):
        unused.append("subset")
    fix = "remove it, or name a dataset as hf://datasets/OWNER/NAME"
    return {name: f"an input that has no {name} to choose; {fix}" for name in unused}
