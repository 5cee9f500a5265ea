"""Retrying transient failures. A failure of storage stops the run, and never rejects a sample."""

import errno
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import TypeVar

from mmprep.errors import RunError, cause_of

T = TypeVar("T")

PAUSES = (0.2, 1.0, 3.0, 10.0, 20.0)
"""Seconds to wait before each retry."""
LONGEST_PAUSE = 120
"""A server that asks for a longer one is not tried again."""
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


def retry_after(error: BaseException) -> float:
    """The seconds that an HTTP error's `Retry-After` asks for, as a number or as a date; or 0."""
    headers = getattr(error, "headers", None) or getattr(error.__cause__, "headers", None) or {}
    value = str(headers.get("Retry-After", "")).strip()
    with suppress(ValueError, OverflowError):
        date = parsedate_tz(value)
        return max(0.0, mktime_tz(date) - time.time() if date else float(value))
    return 0.0


def retrying(
    action: Callable[[], T], is_transient: Callable[[Exception], bool], pauses: Sequence[float]
) -> T:
    """Call `action`, and again after each pause while it fails with a transient error.

    A pause lasts as long as the server asks, if that is longer.
    """
    for pause in pauses:
        try:
            return action()
        except Exception as error:
            if not is_transient(error) or (asked := retry_after(error)) > LONGEST_PAUSE:
                raise
        time.sleep(max(pause, asked))
    return action()


def with_retries(action: Callable[[], T], location: str, remote: bool = False) -> T:
    """For an access to storage. If transient failures persist, this raises `StorageError`."""
    watch.waiting[0] = 1
    try:
        return retrying(action, lambda error: _is_transient(error, remote), PAUSES)
    except Exception as error:  # Each remote file system has its own errors.
        if remote and _is_refusal(error):
            how = "was refused; check the credentials and rights"
        elif (asked := retry_after(error)) > LONGEST_PAUSE:
            how = f"must wait {asked:,.0f} s, as its server asks"
        elif _is_transient(error, remote):
            how = f"failed {len(PAUSES) + 1} times"
        else:
            raise
        raise _failed(location, error, how) from None
    finally:
        watch.waiting[0] = 0


def _is_transient(error: Exception, remote: bool) -> bool:
    if isinstance(error, (*_ANSWERS, RunError, MemoryError)):
        return False
    if remote:
        return not _is_refusal(error)
    return isinstance(error, OSError) and error.errno in _TRANSIENT


def _is_refusal(error: Exception) -> bool:
    return (
        isinstance(error, PermissionError | NotImplementedError)
        or "Credentials" in type(error).__name__
    )


def _failed(location: str, error: Exception, how: str) -> StorageError:
    cause = cause_of(error)
    watch.failure = StorageError(
        f"access to {location} {how} ({cause}). No record is rejected for this, and the same "
        "command resumes the run"
    )
    return watch.failure
