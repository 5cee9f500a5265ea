"""Keeping two runs out of one folder.

Each run leaves a lease there, and renews it. Unlike a file lock, that works on object storage and
across the machines of a cluster. A lease ends when it is not renewed, or, for runs on the same
machine, as soon as its process does.
"""

import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import msgspec

from mmprep.errors import RunError, SettingsError
from mmprep.storage import remote
from mmprep.storage.files import each, make_folder, names_in, remove
from mmprep.storage.locations import is_remote, join
from mmprep.storage.reading import read

RENEW_SECONDS = 15
LASTS_SECONDS = 90


class _Lease(msgspec.Struct):
    claim: str
    host: str
    system: str
    """Equal where process numbers mean the same: within one boot and one container."""
    process: int
    born: str
    renewed: float

    def is_local(self) -> bool:
        return bool(self.system) and self.system == _system()

    def is_live(self) -> bool:
        if self.is_local():
            return _start_time(self.process) == self.born
        return abs(time.time() - self.renewed) < LASTS_SECONDS


def _system() -> str:
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip() + os.readlink("/proc/self/ns/pid")
    return ""


def _start_time(process: int) -> str:
    """Tells processes apart, since their numbers are reused. Empty if the process has ended."""
    with suppress(OSError), open(f"/proc/{process}/stat") as file:
        state, *fields = file.read().rpartition(")")[2].split()
        return "" if state in "ZX" else fields[18]
    return ""


def _write(location: str, lease: _Lease) -> None:
    data = msgspec.json.encode(msgspec.structs.replace(lease, renewed=time.time()))
    if is_remote(location):
        try:
            remote.call(location, lambda system: system.pipe_file(location, data))
        except FileNotFoundError as error:
            raise SettingsError(
                f"{location} cannot be written ({error}); make its bucket"
            ) from None
        return
    make_folder(os.path.dirname(location))
    with open(f"{location}.new", "wb") as file:
        file.write(data)
    os.replace(f"{location}.new", location)


def _live(location: str) -> _Lease | None:
    with suppress(FileNotFoundError, msgspec.DecodeError):
        if (lease := msgspec.json.decode(read(location), type=_Lease)).is_live():
            return lease
    return None


def _is_running(location: str, lease: _Lease) -> bool:
    """For a run on another machine, this waits until its lease is renewed or expires."""
    if not lease.is_local():
        logging.getLogger("mmprep").warning(
            "waiting to see whether a run on %s goes on", lease.host
        )
    while (latest := _live(location)) == lease and not lease.is_local():
        time.sleep(RENEW_SECONDS / 10)
    return latest is not None


@contextmanager
def locked(leases: str, claim: str, clashes: Callable[[str], bool], what: str) -> Iterator[None]:
    """Hold `claim` on `what`, unless a run has one that clashes. `leases` is a folder for this.

    Each run writes its lease before it reads the others, so two cannot both go on.
    """
    lease = _Lease(claim, socket.gethostname(), _system(), os.getpid(), _start_time(os.getpid()), 0)
    location, done = join(leases, f"{uuid.uuid4().hex}.json"), threading.Event()

    def renew() -> None:
        while not done.wait(RENEW_SECONDS):
            # The run itself will meet the same failure.
            with suppress(OSError, RunError, SettingsError):
                _write(location, lease)

    renewer = threading.Thread(target=renew, daemon=True)
    try:
        _write(location, lease)
        renewer.start()
        others = [join(leases, name) for name in names_in(leases) if name.endswith(".json")]
        others = [name for name in others if name != location]
        for name, other in zip(others, each(_live, others, leases), strict=True):
            if other and clashes(other.claim) and _is_running(name, other):
                raise RunError(
                    f"another run is writing {what} (process {other.process} on {other.host}); "
                    "wait for it to end"
                )
        yield
    finally:
        done.set()
        if renewer.is_alive():
            renewer.join()
        with suppress(OSError, RunError):
            remove(location)
            remove(f"{location}.new")
