"""The engines for one machine: workers, each watched for its time and memory, or this process.

Workers are new interpreters. Forked ones hang once the parent has used torch or tokenizers,
and multiprocessing's spawned ones would import the caller's main script again.
"""

import math
import mmap
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Pipe, wait
from typing import Any, Generic, NamedTuple, Self

from mmprep.errors import BadSample, RunError
from mmprep.jobs.options import WorkerLimits
from mmprep.jobs.stage import P
from mmprep.jobs.task import Engine, R, Runner, Task

HEARTBEAT_BYTES = 16
"""Two numbers that the worker keeps current: whether it waits for storage, and its record."""
POLL_SECONDS = 0.1
WORKER = "MMPREP_WORKER"
"""The variable that tells a worker its number, from 0."""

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


@contextmanager
def _interrupts_blocked() -> Iterator[None]:
    """A terminal sends Ctrl-C to the workers too. One that starts here inherits the block, so no
    KeyboardInterrupt can reach it before it has come to ignore them."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class WatchedWorker:
    def __init__(self, imports: Sequence[str], number: int = 0) -> None:
        self.connection, theirs = Pipe()
        with theirs, tempfile.TemporaryFile() as shared, _interrupts_blocked():
            shared.write(bytes(HEARTBEAT_BYTES))
            shared.flush()
            self._heartbeat = memoryview(mmap.mmap(shared.fileno(), HEARTBEAT_BYTES)).cast("q")
            own = {"PYTHONPATH": os.pathsep.join(sys.path), WORKER: str(number)}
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
                env={**os.environ, **_ENVIRONMENT, **own},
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


_TRIES = 3
"""Of a task whose workers end at no record, or at other ones each time."""
_STARVED = 10
"""So many records of one part that lack memory show that the machine or the limit is to blame."""


@dataclass
class _Attempt:
    task: Task
    reported: int = 0
    deaths: Counter[int] = field(default_factory=Counter)
    """By the record at which a worker ended."""

    def learn(self, ending: WorkerFailure) -> None:
        """A worker can be killed, or run out of memory, through no fault of its record. So that is
        blamed only when a second one ends there too."""
        record, fault, how = ending
        self.reported = 0
        self.deaths[record] += 1
        if record and (self.deaths[record] > 1 or fault.reason == "timeout"):
            self.task = replace(
                self.task, failed_records={**self.task.failed_records, record: fault}
            )
        failed_records = self.task.failed_records
        unexplained = sum(count for at, count in self.deaths.items() if at not in failed_records)
        starved = [failure.reason for failure in failed_records.values()].count(
            "out_of_memory"
        ) >= _STARVED
        if unexplained >= _TRIES or starved:
            raise RunError(
                f"the worker on {self.task.name} {how}, as others did before it. The same command "
                "resumes the run; if memory ran out, lower --workers or the media budgets, or "
                "raise --memory-limit"
            )


def local_engine(workers: int, imports: Sequence[str]) -> Engine:
    """A lone worker is worth its start only to a stage that runs decoders, which may hang."""
    return LocalEngine(workers, imports) if workers > 1 or imports else InProcessEngine()


class InProcessEngine:
    """Nothing watches it, so a decoder that hangs or crashes takes the whole run with it."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def run(
        self, runner: Runner[R], tasks: Sequence[Task], report: Callable[[int], None]
    ) -> list[R]:
        with ExitStack() as stack:
            # As in a worker: with more threads, sums can round otherwise and change the bytes.
            if torch := sys.modules.get("torch"):
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(1)
            return [runner(task, report) for task in tasks]


class LocalEngine:
    def __init__(self, workers: int, imports: Sequence[str]) -> None:
        self._imports = imports
        self._workers: list[WatchedWorker] = []
        self._briefed: set[WatchedWorker] = set()
        with ExitStack() as unless_all_start:
            unless_all_start.push(self)
            self._workers.extend(WatchedWorker(imports, n) for n in range(workers))
            unless_all_start.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.stop()

    def run(
        self, runner: Runner[R], tasks: Sequence[Task], report: Callable[[int], None]
    ) -> list[R]:
        """Each task's result, in the order of `tasks`. An engine serves only one runner."""
        busy: dict[WatchedWorker, _Attempt] = {}
        try:
            results = self._share_out(runner, tasks, report, busy)
        finally:
            for worker, attempt in busy.items():
                worker.stop()
                runner.abandon(attempt.task)
        return [results[task.name] for task in tasks]

    def _share_out(
        self,
        runner: Runner[R],
        tasks: Sequence[Task],
        report: Callable[[int], None],
        busy: dict[WatchedWorker, _Attempt],
    ) -> dict[str, R]:
        results: dict[str, R] = {}
        waiting = [_Attempt(task) for task in reversed(tasks)]
        while waiting or busy:
            for worker in self._workers:
                if waiting and worker not in busy:
                    busy[worker] = waiting.pop()
                    self._begin(worker, runner, busy[worker].task)
            ready = wait([worker.connection for worker in busy], POLL_SECONDS)
            for worker, attempt in list(busy.items()):
                ending = None
                match _receive(worker) if worker.connection in ready else (None, None):
                    case "done", result:
                        results[busy.pop(worker).task.name] = result
                    case "failed", error:
                        raise error
                    case "progress", count:
                        attempt.reported += count
                        report(count)
                    case "died", _:
                        ending = worker.end()
                    case _:
                        ending = worker.excess(runner.limits)
                if ending:  # The part starts again in a new worker.
                    self._replace(worker)
                    report(-attempt.reported)
                    attempt.learn(ending)
                    waiting.append(busy.pop(worker))
        return results

    def _begin(self, worker: WatchedWorker, runner: Runner[R], task: Task) -> None:
        worker.restart_clock()
        try:
            if worker not in self._briefed:
                self._briefed.add(worker)
                worker.connection.send(runner)
            worker.connection.send(task)
        except ConnectionError:
            pass  # It has died, as reading from it will show.

    def _replace(self, worker: WatchedWorker) -> None:
        worker.stop()
        self._briefed.discard(worker)
        number = self._workers.index(worker)
        self._workers[number] = WatchedWorker(self._imports, number)


def _receive(worker: WatchedWorker) -> tuple[str | None, Any]:
    try:
        return worker.connection.recv()  # type: ignore[no-any-return]
    except (EOFError, OSError):
        return "died", None


@dataclass(frozen=True)
class _Calls(Generic[R]):
    function: Callable[[Any], R]
    limits: WorkerLimits = WorkerLimits(math.inf, None)  # noqa: RUF009

    def __call__(self, task: Task, report: Callable[[int], None]) -> R:
        return self.function(task.part)

    def abandon(self, task: Task) -> None:
        pass


def in_processes(function: Callable[[P], R], parts: Sequence[P], workers: int) -> list[R]:
    """`map`, for work on the way to a plan. The function must pickle."""
    tasks = [Task(f"planning-{number}", part) for number, part in enumerate(parts)]
    with LocalEngine(workers, ()) as engine:
        return engine.run(_Calls(function), tasks, lambda count: None)
