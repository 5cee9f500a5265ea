"""A bounded local copy of remote packs, which all the ranks and workers of a machine can share."""

import fcntl
import os
from contextlib import ExitStack, suppress
from dataclasses import dataclass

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

    def read_into(self, key: str, buffer: memoryview) -> bool:
        with suppress(OSError), open(self._path(key), "rb") as file:
            os.utime(file.fileno())
            return file.readinto(buffer) == len(buffer)
        return False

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
