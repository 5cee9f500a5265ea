"""What a whole command costs, start-up included. Linux only."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from select import select


@dataclass(frozen=True, order=True)
class Cost:
    seconds: float
    cpu_seconds: float
    megabytes: float
    """The peak of all its processes' resident sizes added up, so libraries count repeatedly."""
    parent_megabytes: float
    worker_megabytes: float
    """The most that any one child has held, by the kernel's own high-water mark."""
    last_line: str
    """Of what it printed."""


def _resident(pid: int) -> list[tuple[int, int]]:
    """Bytes now and at most, of a process and then of its children."""
    with suppress(OSError, KeyError):
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        status = dict(
            line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines()
        )
        now, most = (1024 * int(status[name].split()[0]) for name in ("VmRSS", "VmHWM"))
        return [(now, most), *(size for child in children for size in _resident(int(child)))]
    return [(0, 0)]


def measure(*arguments: object, program: str = sys.executable) -> Cost:
    before, started, peak, parent, worker = os.times(), time.perf_counter(), 0, 0, 0
    with tempfile.TemporaryFile() as log, tempfile.TemporaryFile() as out:
        process = subprocess.Popen([program, *map(str, arguments)], stdout=out, stderr=log)
        ended = os.pidfd_open(process.pid)
        while not select([ended], [], [], 0.1)[0]:
            own, *children = sizes = _resident(process.pid)
            peak, parent = max(peak, sum(now for now, _ in sizes)), max(parent, own[1])
            worker = max([worker, *(most for _, most in children)])
        seconds = time.perf_counter() - started
        os.close(ended)
        if process.wait():
            log.seek(0)
            sys.exit(log.read().decode())
        out.seek(0)
        last_line = out.read().decode().strip().rpartition("\n")[2]
    cpu_seconds = sum(os.times()[2:4]) - sum(before[2:4])
    return Cost(seconds, cpu_seconds, peak / 1e6, parent / 1e6, worker / 1e6, last_line)


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
