"""Opening the annotation files. An index or a manifest is replaced by the files that it lists."""

import os.path
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mmprep import storage
from mmprep.errors import SettingsError
from mmprep.ingest.inputs.dataset_lists import dataset_list
from mmprep.ingest.inputs.recordings import with_recordings
from mmprep.ingest.locate.paths import RedirectRule, portable, redirect, remote_locations
from mmprep.ingest.readers import excel, kaldi, lhotse
from mmprep.ingest.readers.base import AnnotationFile, value_or_error
from mmprep.ingest.readers.containers import recognise
from mmprep.ingest.readers.json_files import parse_json
from mmprep.ingest.settings import IngestSettings

_MAY_BE_INDEX = ("json", "json_record", "jsonl", "txt")
_LISTING = re.compile(r"(?i)([^,]*),\s*(\S.*\.jsonl?(\.gz|\.zst)?)")
"""A line of MindSpeed-MM's `combine`, `sorafeatured` and `vace` manifests."""
_FIRST_PATHS = {"scp": kaldi.first_path, "segments": kaldi.first_path, "lhotse": lhotse.first_path}


@dataclass(frozen=True)
class FileLocation:
    path: str
    """Where a file is read. For a pipe or the Hub, that is a copy."""
    folder: str
    """Where the files that it lists are looked for."""
    roots: tuple[str, ...]


@dataclass(frozen=True)
class IndexExpander:
    settings: IngestSettings
    rules: Sequence[RedirectRule]
    wanted: Collection[str]
    """The columns that --column names."""

    def sources(self, files: Mapping[str, FileLocation]) -> list[AnnotationFile]:
        found = [(name, source) for name, file in files.items() for source in self._in(name, file)]
        # A folder or a glob may lead both to an index and to the files that it lists.
        listed = {source.name for name, source in found if source.name != name}
        sources = [source for name, source in found if source.name != name or name not in listed]
        distinct = {(s.name, s.roots, *(other.path for other in s.beside)): s for s in sources}
        return list(map(self._rooted, with_recordings(list(distinct.values()), self._open)))

    def _rooted(self, source: AnnotationFile) -> AnnotationFile:
        """Kaldi's and lhotse's paths start where their recipe ran, which is some folder above."""
        if source.container not in _FIRST_PATHS or self.settings.media_root:
            return source
        path = redirect(portable(_FIRST_PATHS[source.container](source)), self.rules)
        if (base := base_of(path, source.roots[0])) in (None, *source.roots):
            return source
        return replace(source, roots=(str(base), *source.roots))

    def _in(self, name: str, file: FileLocation) -> Iterator[AnnotationFile]:
        source, folder = self._open(name, file.path, file.roots), file.folder
        head = source.stream.head() if source.container in _MAY_BE_INDEX else b""
        if source.container == "txt" and self.settings.format != "text" and is_listing(head):
            yield from self._listed(source, folder)
        elif b'"shardlist"' in head and (index := _json(source)).get("shardlist") is not None:
            yield from self._shards(index, name, folder)
        elif listed := dataset_list(source.stream, head):
            raise SettingsError(
                f"{name} is {listed.trainer}'s list of datasets, each with settings of its own; "
                "give it alone as a dataset's `files` in a recipe, or name the files that it lists"
            )
        elif source.container == "excel":
            yield from excel.sheets_of(source, self.settings.subset, self.wanted)
        else:
            yield source

    def _open(self, name: str, path: str, roots: tuple[str, ...]) -> AnnotationFile:
        version = storage.version_of(path)
        source = recognise(name, path, self.settings, self.wanted)
        if source.stream.path != path:  # Kaldi's `segments` stand in for their list of sounds.
            version = storage.version_of(source.stream.path)
        source = replace(source, roots=roots, version=version)
        stem = re.sub(r"\.[^./]*(\.gz|\.zst)?$", "", path)
        count: Any = None
        if source.container == "tar" and storage.file_size(stats := f"{stem}_stats.json"):
            count = _json(recognise(stats, stats, self.settings, ())).get("successes")
        if source.container == "pickle" and storage.file_size(f"{stem}.count"):
            count = value_or_error(parse_json, storage.read(f"{stem}.count"))
        return replace(source, declared=_count(count))

    def _find(self, written: str, folder: str) -> str:
        """Look beside the index, then under the media roots, then in the working directory."""
        path = redirect(portable(written), self.rules)
        places = [storage.join(base, path) for base in (folder, *self.settings.media_root, "")]
        if not storage.is_allowed(path, self._locations(folder)):
            raise SettingsError(
                f"an index in {folder} names the URL {written[:200]}; map it with --redirect, or "
                "add --allow-remote if it is on object storage"
            )
        places = [storage.absolute(place) for place in places]
        return next(filter(storage.exists, places), places[0])

    def _locations(self, folder: str) -> tuple[str, ...]:
        given = [folder, *self.settings.media_root, *(new for _, new in self.rules)]
        return remote_locations(given, self.settings.allow_remote)

    def _file(self, written: str, folder: str, where: str) -> str:
        if storage.file_size(path := self._find(written, folder)) is None:
            raise SettingsError(
                f"{where} lists {written}, which is not at {path}; fetch it, or add --redirect"
            )
        return path

    def _listed(self, source: AnnotationFile, folder: str) -> Iterator[AnnotationFile]:
        lines = source.stream.whole().splitlines()
        for number, data in enumerate(lines, 1):
            if not (line := data.decode(errors="replace").strip()):
                continue
            where = f"{source.name}:{number}"
            if not (entry := _LISTING.fullmatch(line)):
                raise SettingsError(
                    f"{where}: {line[:80]!r} is not MEDIA_ROOT,ANNOTATIONS.json like the first "
                    "line; correct it, or add --format text if the lines are just text"
                )
            path = self._file(entry[2], folder, where)
            roots = (self._find(entry[1].strip(), folder), *self.settings.media_root)
            yield self._open(path, path, tuple(dict.fromkeys(roots)))

    def _shards(self, index: dict[str, Any], name: str, folder: str) -> Iterator[AnnotationFile]:
        shards = index["shardlist"]
        if index.get("datasets") or not isinstance(shards, list):
            raise SettingsError(f"{name} refers to other wids indexes; name those instead")
        for shard in shards:
            if not (isinstance(shard, dict) and isinstance(url := shard.get("url"), str)):
                raise SettingsError(f"{name} lists a shard without a 'url'; correct it")
            based = storage.join(str(index.get("base") or ""), url)
            beside = storage.is_remote(url) or storage.exists(self._find(url, folder))
            path = self._file(url if beside else based, folder, name)
            source = self._open(path, path, self.settings.media_root or (folder,))
            yield replace(source, declared=_count(shard.get("nsamples")))


def base_of(path: str, folder: str) -> str | None:
    """The nearest local folder, from `folder` upwards, under which a relative path exists."""
    if not path or os.path.isabs(path) or any(map(storage.is_remote, (path, folder))):
        return None
    while not storage.exists(storage.join(folder, path)):
        if folder == (folder := os.path.dirname(folder)):
            return None
    return folder


def is_listing(head: bytes) -> bool:
    first = b"".join(head.strip().splitlines()[:1]).decode(errors="replace").strip()
    return _LISTING.fullmatch(first[:4096]) is not None


def _json(source: AnnotationFile) -> dict[str, Any]:
    value = value_or_error(parse_json, source.stream.whole())
    return value if isinstance(value, dict) else {}


def _count(value: Any) -> int | None:
    return value if type(value) is int and 0 < value < 1 << 31 else None
