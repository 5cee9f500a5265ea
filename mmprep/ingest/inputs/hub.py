"""Datasets of the Hugging Face Hub, fetched into its usual cache at one commit."""

import os.path
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import quote, unquote

import msgspec

from mmprep import storage
from mmprep.errors import RunError, SettingsError
from mmprep.format.tables import open_table
from mmprep.ingest.inputs.splits import CARD, HOLD_MEDIA, configs_in, data_files
from mmprep.ingest.readers.containers import annotation_suffix
from mmprep.ingest.readers.kaldi import SEGMENTS, TRANSCRIPTS
from mmprep.ingest.settings import IngestSettings
from mmprep.ingest.values import kind_of

_DATASET = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@(refs/\w+/\w+|[^/]+))?/?")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_CONVERTED = "refs/convert/parquet"
_THREADS = 8


def is_dataset(name: str) -> bool:
    """Whether it names a whole dataset. A longer URL names files, as on any object storage."""
    return _DATASET.fullmatch(name) is not None


@dataclass(frozen=True)
class HubSnapshot:
    repository: str
    revision: str
    commit: str
    files: list[str]

    @classmethod
    def of(cls, name: str, revision: str | None) -> Self:
        match = _DATASET.fullmatch(name)
        assert match
        if match[2] and revision and unquote(match[2]) != revision:
            raise SettingsError(f"{name} names another revision than --revision; give one")
        revision = revision or unquote(match[2] or "main")
        with _explained(match[1], revision):
            return cls(match[1], revision, *_listing(match[1], revision))

    def url(self, file: str) -> str:
        return f"hf://datasets/{self.repository}@{self.commit}/{file}"

    def fetch(self, files: Sequence[str]) -> list[str]:
        """Download the files that the cache lacks, and give the local paths of all."""
        from huggingface_hub import hf_hub_download

        def fetch(file: str) -> str:
            return hf_hub_download(self.repository, file, repo_type="dataset", revision=self.commit)

        with _explained(self.repository, self.revision):
            pool = ThreadPoolExecutor(_THREADS)
            try:
                return list(pool.map(fetch, files))
            finally:
                pool.shutdown(cancel_futures=True)

    def annotations(self, settings: IngestSettings) -> tuple[list[str], list[str]]:
        """The annotation files to read, and those left out."""
        configs: dict[str, dict[str, Any]] = {}
        if self.revision == _CONVERTED:
            folders = [file.partition("/")[0] for file in self.files if "/" in file]
            configs = {folder: {"data_dir": folder} for folder in folders}
        elif CARD in self.files:
            configs = configs_in(storage.read(self.fetch([CARD])[0]), self.repository)
        return data_files(self.repository, self.files, configs, settings.subset, settings.split)

    def first_files(self, files: Sequence[str], rows: int) -> Sequence[str]:
        """The fewest files that hold `rows` rows, so that a trial run need not fetch them all."""
        for taken, file in enumerate(files, 1):
            if not file.endswith(".parquet"):
                break
            with open_table(self.fetch([file])[0]) as table:
                if (rows := rows - table.metadata.num_rows) <= 0:
                    return files[:taken]
        return files

    def media_beside(self, annotations: Sequence[str]) -> list[str]:
        """The media files under the annotations' folders, or all if none lies there."""
        naming = [
            file
            for file in annotations
            if annotation_suffix(file) not in HOLD_MEDIA or file.endswith("metadata.parquet")
        ]
        media = [file for file in self.files if naming and kind_of(file)]
        folders = tuple({os.path.join(os.path.dirname(file), "") for file in naming})
        return [file for file in media if file.startswith(folders)] or media

    def fetch_tables_beside(self, annotations: Sequence[str]) -> None:
        """Fetch the transcripts and segments that Kaldi's lists are read with."""
        folders = {os.path.dirname(file) for file in annotations if file.endswith(".scp")}
        tables = {os.path.join(folder, n) for folder in folders for n in (TRANSCRIPTS, SEGMENTS)}
        self.fetch([file for file in self.files if file in tables])

    def media_root(self, root: str, top: str) -> tuple[str, list[str]]:
        """Where a folder or a zip archive of this dataset lies in its cached `top`, and its files.

        Any other root stays as it is.
        """
        url = f"hf://datasets/{self.repository}/"
        if not (inner := root + "/").startswith(url):
            return root, []
        inner = inner.removeprefix(url)
        files = [f for f in self.files if f.startswith(inner) or inner.startswith(f + "/")]
        if not files:
            raise SettingsError(f"--media-root {root} is not in the dataset; correct it")
        return os.path.normpath(os.path.join(top, inner)), files


@dataclass
class HubMedia:
    """Loose media files that are not fetched yet, since a trial needs only a few of them."""

    snapshot: HubSnapshot
    top: str
    """The snapshot's folder in the cache."""
    files: list[str]
    """Sorted."""

    def at(self, path: str, is_video: bool) -> list[str]:
        """Those that will lie at a local path: one file, or the frames in a video's folder."""
        path = os.path.normpath(path)
        if not path.startswith(top := os.path.join(self.top, "")):
            return []
        name = path.removeprefix(top)
        if self.files[(first := bisect_left(self.files, name)) : first + 1] == [name]:
            return [name]
        start, stop = (bisect_left(self.files, name + end) for end in "/0")  # "0" follows "/".
        return self.files[start:stop] if is_video else []


def _listing(repository: str, revision: str) -> tuple[str, list[str]]:
    """The commit and its files. They are saved for use offline, since the Hub's cache cannot
    tell a whole dataset from a partly fetched one."""
    from huggingface_hub import HfApi, constants

    def note(revision: str) -> str:
        name = quote(f"{repository}@{revision}.json", safe="@")
        return os.path.join(constants.HF_ASSETS_CACHE, "mmprep", "hub", "listings", name)

    if (constants.HF_HUB_OFFLINE or _COMMIT.fullmatch(revision)) and storage.exists(note(revision)):
        return msgspec.json.decode(storage.read(note(revision)), type=tuple[str, list[str]])
    if constants.HF_HUB_OFFLINE:
        raise SettingsError(
            f"{repository} was never ingested at {revision!r} here, and HF_HUB_OFFLINE is set; "
            "run the command once with the network"
        )
    api = HfApi()
    commit = str(api.dataset_info(repository, revision=revision).sha)
    listing = commit, api.list_repo_files(repository, repo_type="dataset", revision=commit)
    with suppress(OSError):  # The cache may be read-only.
        for path in (note(revision), note(commit)):
            with storage.Writer(draft := f"{path}.{os.getpid()}") as file:
                file.write(msgspec.json.encode(listing))
            storage.move(draft, path)
    return listing


@contextmanager
def _explained(repository: str, revision: str) -> Iterator[None]:
    from huggingface_hub import constants, errors

    try:
        yield
    except errors.GatedRepoError:
        raise SettingsError(
            f"{repository} is gated; accept its terms on the Hub, and log in with `hf auth login`"
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise SettingsError(
            f"the Hub has no dataset {repository} that you may read; correct the name, or log in "
            "with `hf auth login`"
        ) from None
    except errors.RevisionNotFoundError:
        raise SettingsError(
            f"{repository} has no revision {revision!r}; give a branch, a tag or a commit"
        ) from None
    except Exception as error:
        # The library's HTTP client, and so the class of its failures, differs between versions.
        libraries = ("huggingface_hub", "httpx", "requests")
        if not (isinstance(error, OSError) or type(error).__module__.startswith(libraries)):
            raise
        fix = "run this again, or set HF_HUB_OFFLINE=1 to use what an earlier run fetched"
        if constants.HF_HUB_OFFLINE:
            fix = "run this once with the network, and without HF_HUB_OFFLINE"
        raise RunError(
            f"{repository} cannot be fetched ({' '.join(str(error).split()):.300}); {fix}"
        ) from None
