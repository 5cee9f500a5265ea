"""Resolving a part's media references: finding files, and storing embedded or downloaded media."""

import io
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import IO

from mmprep import storage
from mmprep.errors import BadSample
from mmprep.ingest.locate.paths import MediaLocator, MediaReference
from mmprep.jobs.output import PartOutput
from mmprep.media.source import media_digest

THREADS = 16
_SLOW_SECONDS = 1e-4
"""Per record. Slower look-ups are on a network, where threads help. On a local disk they hurt."""

MediaContents = dict[int, IO[bytes]]
"""Embedded or downloaded media, by its reference's position in the record."""


class MediaResolver:
    def __init__(
        self,
        locator: MediaLocator,
        allow_remote: bool,
        out: PartOutput,
        name: str,
        stack: ExitStack,
    ) -> None:
        """`name` is the file of the output folder that takes embedded and downloaded media."""
        self._locator, self._out, self._name, self._stack = locator, out, name, stack
        self._download: Callable[[str], IO[bytes]] | None = None
        if allow_remote:
            from mmprep.ingest.locate.download import Downloader

            self._download = Downloader()
        self._file: storage.Writer | None = None
        self._offsets: dict[str, int] = {}

    def resolve(self, records: Sequence[list[MediaReference]]) -> list[BadSample | None]:
        """For each record's references, what is wrong with them."""
        found, started = [], time.perf_counter()
        if not self._download:
            found = [self._find(references) for references in records[:16]]
        slow = self._download or time.perf_counter() - started > 16 * _SLOW_SECONDS
        rest = records[len(found) :]
        if slow and rest:
            with ThreadPoolExecutor(THREADS) as pool:
                found += pool.map(self._find, rest)
        else:
            found += map(self._find, rest)
        return [
            self._store(references, result) if type(result) is dict else result  # type: ignore[misc]
            for references, result in zip(records, found, strict=True)
        ]

    def _find(self, references: list[MediaReference]) -> MediaContents | BadSample | None:
        fetched = None
        try:
            for place, reference in enumerate(references):
                if (content := self._content(reference)) is not None:
                    fetched = (fetched or {}) | {place: content}
        except BadSample as error:
            for content in (fetched or {}).values():
                content.close()
            return error.with_traceback(None)
        return fetched

    def _content(self, reference: MediaReference) -> IO[bytes] | None:
        """None if the media has a file of its own."""
        if reference.data is not None:
            return io.BytesIO(reference.data)
        try:
            self._locator.locate(reference)
        except BadSample:
            if not (self._download and reference.url):
                raise
            return self._download(reference.url)
        if not self._locator.is_foreign(url := reference.media.path):
            return None
        if self._download:
            return self._download(url)
        if self._locator.check:
            raise BadSample(
                "remote_media",
                f"{url[:200]} is a URL; add --allow-remote to download it, or map it to a copy "
                "with --redirect URL=FOLDER. If it only says where a text came from, add "
                "--format text",
            )
        return None

    def _store(self, references: list[MediaReference], fetched: MediaContents) -> BadSample | None:
        with ExitStack() as stack:
            sizes = {place: stack.enter_context(file).seek(0, 2) for place, file in fetched.items()}
            if not all(sizes.values()):
                return BadSample("truncated_media", "the embedded or downloaded media is empty")
            self._file = self._file or self._stack.enter_context(self._out.open(self._name))
            for place, content in fetched.items():
                digest = media_digest(content)
                if digest not in self._offsets:
                    self._offsets[digest] = self._file.size
                    content.seek(0)
                    while block := content.read(1 << 22):
                        self._file.write(block)
                media = references[place].media
                media.path, media.digest, media.crc32 = self._name, digest, None
                media.offset, media.size = self._offsets[digest], sizes[place]
        return None

    def finish(self) -> None:
        if self._file:
            self._out.list_index(self._name, self._file)
