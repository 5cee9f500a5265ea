"""The engines for one machine: fresh single-threaded workers, or this very process."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from multiprocessing.connection import wait
from typing import Any, Self

from mmprep.errors import RunError
from mmprep.jobs.output import Receipt
from mmprep.jobs.task import Engine, Task, TaskRunner
from mmprep.jobs.watchdog import POLL_SECONDS, WatchedWorker, WorkerFailure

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
        self, runner: TaskRunner, tasks: Sequence[Task], report: Callable[[int], None]
    ) -> list[Receipt | None]:
        with ExitStack() as stack:
            # As in a worker: with more threads, sums can round otherwise and change the bytes.
            if torch := sys.modules.get("torch"):
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(1)
            return [runner(task, report) for task in tasks]


class LocalEngine:
    def __init__(self, workers: int, imports: Sequence[str]) -> None:
        self._imports = imports
        self._workers = [WatchedWorker(imports) for _ in range(workers)]
        self._briefed: set[WatchedWorker] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.stop()

    def run(
        self, runner: TaskRunner, tasks: Sequence[Task], report: Callable[[int], None]
    ) -> list[Receipt | None]:
        """Each task's result, in the order of `tasks`. An engine serves only one runner."""
        busy: dict[WatchedWorker, _Attempt] = {}
        try:
            results = self._share_out(runner, tasks, report, busy)
        finally:
            for worker, attempt in busy.items():
                worker.stop()
                runner.folder.discard_drafts(attempt.task.name)
        return [results[task.name] for task in tasks]

    def _share_out(
        self,
        runner: TaskRunner,
        tasks: Sequence[Task],
        report: Callable[[int], None],
        busy: dict[WatchedWorker, _Attempt],
    ) -> dict[str, Receipt | None]:
        results: dict[str, Receipt | None] = {}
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

    def _begin(self, worker: WatchedWorker, runner: TaskRunner, task: Task) -> None:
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
        self._workers[self._workers.index(worker)] = WatchedWorker(self._imports)


def _receive(worker: WatchedWorker) -> tuple[str | None, Any]:
    try:
        return worker.connection.recv()  # type: ignore[no-any-return]
    except (EOFError, OSError):
        return "died", None
