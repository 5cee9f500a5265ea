"""A worker process as its parent sees it: what it is working on, for how long, in how much memory.

Workers are new interpreters. Forked ones hang once the parent has used torch or tokenizers,
and multiprocessing's spawned ones would import the caller's main script again.
"""

import mmap
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Pipe
from typing import NamedTuple

from mmprep.errors import BadSample
from mmprep.jobs.options import WorkerLimits

HEARTBEAT_BYTES = 16
"""Two numbers that the worker keeps current: whether it waits for storage, and its record."""
POLL_SECONDS = 0.1

_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # Otherwise glibc hands each image's memory back to the kernel, and faults it in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}
_AGAIN = "--retry-rejects tries it again"


class WorkerFailure(NamedTuple):
    record: int
    fault: BadSample
    """The record's reject, if it is to blame."""
    how: str


class WatchedWorker:
    def __init__(self, imports: Sequence[str]) -> None:
        self.connection, theirs = Pipe()
        with theirs, tempfile.TemporaryFile() as shared:
            shared.write(bytes(HEARTBEAT_BYTES))
            shared.flush()
            self._heartbeat = memoryview(mmap.mmap(shared.fileno(), HEARTBEAT_BYTES)).cast("q")
            descriptors = [theirs.fileno(), shared.fileno()]
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "mmprep.jobs.worker",
                    *map(str, descriptors),
                    *imports,
                ],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=descriptors,
                env={**os.environ, **_ENVIRONMENT, "PYTHONPATH": os.pathsep.join(sys.path)},
            )
        self.restart_clock()

    @property
    def record(self) -> int:
        """Which of its part's records it is at, from 1. Between records, 0."""
        return self._heartbeat[1]

    def restart_clock(self) -> None:
        self._timed, self._seconds, self._polled = 0, 0.0, time.monotonic()

    def excess(self, limits: WorkerLimits) -> WorkerFailure | None:
        """Whether it has passed a limit, and must be ended. To be called often."""
        record, now = self.record, time.monotonic()
        # A machine that was suspended, or storage that is slow, is not the sample's doing.
        passed = 0 if self._heartbeat[0] else min(now - self._polled, 5 * POLL_SECONDS)
        self._seconds = self._seconds + passed if record == self._timed else 0
        self._timed, self._polled = record, now
        if record and self._seconds > limits.seconds:
            message = f"took over --time-limit {limits.seconds:g} s; raise that, and {_AGAIN}"
            return WorkerFailure(record, BadSample("timeout", message), "passed --time-limit")
        if record and self._resident() > limits.memory() * 1e9 and record == self.record:
            message = (
                f"needed over --memory-limit {limits.memory():.3g} GB; raise that, and {_AGAIN}"
            )
            return WorkerFailure(
                record, BadSample("out_of_memory", message), "passed --memory-limit"
            )
        return None

    def _resident(self) -> int:
        with suppress(OSError), open(f"/proc/{self._process.pid}/statm") as file:
            return int(file.read().split()[1]) * mmap.PAGESIZE
        return 0

    def end(self) -> WorkerFailure:
        """Of a worker that has died."""
        status = self._process.wait()
        how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
        if status == -signal.SIGKILL:
            message = f"was twice killed, as when the machine has no memory left; {_AGAIN}"
            return WorkerFailure(self.record, BadSample("out_of_memory", message), how)
        message = f"crashed twice (the worker {how}); convert the media"
        return WorkerFailure(self.record, BadSample("crash", message), how)

    def stop(self) -> None:
        if self.connection.closed:
            return
        self._process.kill()
        self._process.communicate()
        self.connection.close()
