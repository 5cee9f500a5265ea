"""Getting packs from their shards: by ranged reads, ahead of time, and through a local cache."""

import fcntl
import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

from mmprep import storage
from mmprep.errors import RunError
from mmprep.format.compact import ORIGINAL
from mmprep.format.manifest import REMAKE, File, PackManifest, require_unchanged
from mmprep.format.media_store import MediaFinder
from mmprep.format.records import Record
from mmprep.format.shards import (
    checksums_name,
    offsets_name,
    pack_key,
    read_checksums,
    read_offsets,
)
from mmprep.stream.order import WINDOW, PackAddress
from mmprep.stream.pack import Pack

_SUFFIX = ".pack"
_LEDGER = "mmprep-cache.size"
_AFTER_EVICTION = 0.9
"""Of the bound. Eviction lists the whole folder, so it makes room for many packs at once."""


@dataclass(frozen=True)
class PackCache:
    """Training never fails for its sake: what cannot be read or written here is just fetched."""

    folder: str
    most_bytes: int

    def _path(self, key: str) -> str:
        return os.path.join(self.folder, f"mmprep-{key}{_SUFFIX}")

    def read(self, key: str) -> torch.Tensor | None:
        with suppress(OSError), open(self._path(key), "rb") as file:
            os.utime(file.fileno())
            buffer = torch.empty(os.fstat(file.fileno()).st_size, dtype=torch.uint8)
            return buffer[: file.readinto(buffer.numpy().data)]
        return None

    def write(self, key: str, data: memoryview) -> None:
        if len(data) > self.most_bytes * _AFTER_EVICTION:
            return
        with suppress(OSError):
            os.makedirs(self.folder, exist_ok=True)
            with open(os.path.join(self.folder, _LEDGER), "a+") as ledger, ExitStack() as stack:
                fcntl.flock(ledger, fcntl.LOCK_EX)
                # Closing would not release it if a DataLoader has forked meanwhile.
                stack.callback(fcntl.flock, ledger, fcntl.LOCK_UN)
                ledger.seek(0)
                # It is counted before it is written, so the ledger can only be too high.
                total = int(text) if (text := ledger.read()).isdecimal() else self.most_bytes
                if total + len(data) > self.most_bytes:
                    total = self._evict(self.most_bytes * _AFTER_EVICTION - len(data))
                ledger.truncate(0)
                ledger.write(str(total + len(data)))
                ledger.flush()
                with open(self._path(key), "wb") as file:
                    file.write(data)

    def _evict(self, most: float) -> int:
        """Remove the packs that were used longest ago. Returns the bytes that are left."""
        with os.scandir(self.folder) as entries:
            cached = (
                e for e in entries if e.name.startswith("mmprep-") and e.name.endswith(_SUFFIX)
            )
            packs = sorted((e.stat().st_mtime_ns, e.stat().st_size, e.path) for e in cached)
        total = sum(size for _, size, _ in packs)
        for _, size, path in packs:
            if total <= most:
                break
            os.remove(path)
            total -= size
        return total


class PackFetcher:
    def __init__(
        self,
        folder: str,
        manifest: PackManifest,
        shards: Sequence[File],
        media: bool,
        cache: PackCache | None,
    ) -> None:
        self._folder, self._shards, self._media, self._cache = folder, shards, media, cache
        self._indexes = {file.name: file for file in manifest.indexes}
        self._digest = manifest.digest()
        every = manifest.parts + manifest.validation_shards()
        firsts = accumulate((shard.count or 0 for shard in every), initial=0)
        self._first_packs = {shard.name: first for shard, first in zip(every, firsts, strict=False)}
        self._process = 0
        self._finder = MediaFinder.of(folder, manifest)
        if media:
            self._finder.open()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_process": 0, "_threads": None, "_ahead": {}, "_lock": None}

    def _start(self) -> None:
        """In each process anew, since threads do not survive a fork."""
        self._process, self._lock = os.getpid(), threading.Lock()
        self._threads = ThreadPoolExecutor(8)
        self._ahead: dict[PackAddress, Future[Pack]] = {}
        self._contents: dict[int, tuple[list[int], list[int]]] = {}

    def get(self, places: Sequence[PackAddress], later: Sequence[PackAddress]) -> list[Pack]:
        """The packs at `places`. Those that will be wanted `later` are fetched meanwhile."""
        if self._process != os.getpid():
            self._start()
        wanted = dict.fromkeys([*places, *later] if later else self._ahead.keys() & places)
        for place in self._ahead.keys() - wanted:
            self._ahead.pop(place).cancel()
        for place in wanted:
            if place not in self._ahead:
                self._ahead[place] = self._threads.submit(self._read, place)
        packs = []
        for place in places:
            future = self._ahead.pop(place, None)
            packs.append(self._finished(future.result() if future else self._read(place)))
        return packs

    def _path(self, place: PackAddress) -> str:
        return storage.join(self._folder, self._shards[place[0]].name)

    def _read(self, place: PackAddress) -> Pack:
        try:
            return self._fetch(place)
        except (RunError, OSError) as error:
            require_unchanged(self._folder, self._digest)  # If so, the shard is not to blame.
            if isinstance(error, RunError):
                raise
            raise RunError(
                f"{self._path(place)} cannot be read ({error}); restore it, then resume"
            ) from None

    def _fetch(self, place: PackAddress) -> Pack:
        path, (shard, number) = self._path(place), place
        file, (offsets, checksums) = self._shards[shard], self._contents_of(shard)
        first, end = offsets[number : number + 2]
        key = pack_key(self._first_packs[file.name] + number)

        def checked(pack: Pack) -> Pack:
            if pack.record.key != key or (checksums and pack.record.checksum != checksums[number]):
                raise RunError(
                    f"{path} was replaced: its pack {key} is not the one that the manifest "
                    f"lists; {REMAKE}"
                )
            return pack

        cache, name = (
            self._cache if self._media else None,
            f"{file.crc32:08x}-{file.size:x}-{first:x}",
        )
        if cache and (buffer := cache.read(name)) is not None:
            with suppress(RunError):  # A copy that is damaged or another pack's is fetched again.
                if (record := Record.parse(buffer.numpy().data, path, first)).size == len(buffer):
                    return checked(Pack(buffer, record))
        pack = checked(Pack.read(path, first, end - first, self._media, self._finder))
        if not checksums:
            require_unchanged(self._folder, self._digest)
        if cache:
            cache.write(name, pack.buffer.numpy().data)
        return pack

    def _contents_of(self, shard: int) -> tuple[list[int], list[int]]:
        """The offsets of its packs, and their checksums if it has any."""
        with self._lock:
            if shard not in self._contents:
                if len(self._contents) >= 2 * WINDOW:
                    del self._contents[next(iter(self._contents))]
                name = self._shards[shard].name
                listed = self._indexes.get(checksums_name(name))
                self._contents[shard] = (
                    read_offsets(self._folder, self._indexes[offsets_name(name)]),
                    read_checksums(self._folder, listed) if listed else [],
                )
            return self._contents[shard]

    def _finished(self, pack: Pack) -> Pack:
        if not (self._media and any(i.encoding == ORIGINAL for i in pack.record.meta.media)):
            return pack
        from mmprep.stream.compact import decoded  # Only this store needs the decoders.

        return decoded(pack)
