"""Retrying transient failures. A failure of storage stops the run, and never rejects a sample."""

import errno
import time
from collections.abc import Callable
from typing import TypeVar

from mmprep.errors import RunError

T = TypeVar("T")

PAUSES = (0.2, 1.0, 3.0, 10.0, 20.0)
"""Before each further try."""
_TRANSIENT = {
    *(errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.ETIMEDOUT, errno.ENOTCONN),
    *(errno.ECONNRESET, errno.ECONNABORTED, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN),
}
_ANSWERS = (FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError)
"""A server that says one of these is working."""


class StorageError(RunError):
    """Not an OSError, so that no decoder takes it for a damaged file."""


class StorageWatch:
    """What storage is doing in this process, for whoever judges samples."""

    def __init__(self) -> None:
        self.waiting = memoryview(bytearray(8)).cast("q")
        """1 while it is being waited for. A worker points this at memory that its parent sees."""
        self.failure: StorageError | None = None

    def raise_failure(self) -> None:
        """Decoders that read through callbacks can swallow the error, and just see the file end."""
        failure, self.failure = self.failure, None
        if failure:
            raise failure


watch = StorageWatch()


def with_retries(action: Callable[[], T], location: str, remote: bool = False) -> T:
    watch.waiting[0] = 1
    try:
        for pause in PAUSES:
            try:
                return action()
            except Exception as error:  # Each remote file system has its own errors.
                if not _is_transient(error, location, remote):
                    raise
            time.sleep(pause)
        try:
            return action()
        except Exception as error:
            if not _is_transient(error, location, remote):
                raise
            raise _failed(location, error, f"failed {len(PAUSES) + 1} times") from None
    finally:
        watch.waiting[0] = 0


def _is_transient(error: Exception, location: str, remote: bool) -> bool:
    if isinstance(error, (*_ANSWERS, RunError, MemoryError)):
        return False
    if not remote:
        return isinstance(error, OSError) and error.errno in _TRANSIENT
    if (
        isinstance(error, PermissionError | NotImplementedError)
        or "Credentials" in type(error).__name__
    ):
        raise _failed(location, error, "was refused; check the credentials and rights") from None
    return True


def _failed(location: str, error: Exception, how: str) -> StorageError:
    cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
    watch.failure = StorageError(
        f"access to {location} {how} ({cause}). No record is rejected for this, and the same "
        "command resumes the run"
    )
    return watch.failure
