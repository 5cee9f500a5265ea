"""The Ray engine. Ray places tasks, and repeats those of a node that is lost.

Each Ray worker hands its tasks to a local worker of its own, so that they run just as they do on
one machine: with one thread, and under the same limits.
"""

import os
import uuid
from collections.abc import Callable, Sequence
from typing import Any, Self

from mmprep.errors import RunError, SettingsError
from mmprep.jobs.local_engine import local_engine
from mmprep.jobs.output import Receipt, StrictStop
from mmprep.jobs.task import Engine, Task, TaskRunner

_RETRIES = 20
"""Of one task, after losing its node or its Ray worker."""
_QUEUED = 1000
"""Tasks that Ray knows of at once. An autoscaler adds nodes for those that wait."""

_held: tuple[str, TaskRunner, Engine] | None = None


def _run_there(run: str, runner: list[Any], task: Task) -> tuple[Receipt | None, Exception | None]:
    """The runner's reference is in a list, so that Ray does not unpickle it for each task."""
    import ray

    global _held
    if _held is None or _held[0] != run:
        _release()
        received: TaskRunner = ray.get(runner[0])
        _held = run, received, local_engine(1, received.stage.worker_imports)
    try:
        return _held[2].run(_held[1], [task], lambda _: None)[0], None
    except (RunError, SettingsError, StrictStop, OSError) as error:
        _release()
        return None, error


def _release() -> None:
    global _held
    if _held:
        _held[2].__exit__()
    _held = None


class RayEngine:
    def __init__(self, workers: int, wants_gpu: bool = False) -> None:
        """`workers` bounds the tasks that run at once; 0 leaves that to the cluster's CPUs."""
        try:
            import ray
        except ImportError:
            raise SettingsError("--engine ray needs Ray: pip install 'mmprep[ray]'") from None
        self._ray, self._most, self._joined = ray, workers or _QUEUED, not ray.is_initialized()
        self._wants_gpu = wants_gpu
        self._run, self._runner = uuid.uuid4().hex, None
        if self._joined:
            try:
                ray.init(os.environ.get("RAY_ADDRESS") or "auto", logging_level="ERROR")
            except ConnectionError:
                raise SettingsError(
                    "--engine ray found no cluster; run `ray start --head`, or set RAY_ADDRESS"
                ) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._joined:
            self._ray.shutdown()

    def run(
        self, runner: TaskRunner, tasks: Sequence[Task], report: Callable[[int], None]
    ) -> list[Receipt | None]:
        ray = self._ray
        self._runner = self._runner or ray.put(runner)
        gpus = int(self._wants_gpu and "GPU" in ray.cluster_resources())
        # By default Ray ends a process after each task on a GPU, and with it the loaded model.
        needs = {"num_cpus": 1, "num_gpus": gpus, "max_calls": 0, "max_retries": _RETRIES}
        submit = ray.remote(**needs)(_run_there).remote
        waiting, running, results = list(reversed(tasks)), dict[Any, Task](), {}
        try:
            while waiting or running:
                while waiting and len(running) < self._most:
                    task = waiting.pop()
                    running[submit(self._run, [self._runner], task)] = task
                for done in ray.wait(list(running), timeout=1)[0]:
                    task = running.pop(done)
                    try:
                        results[task.name], error = ray.get(done)
                    except ray.exceptions.RayTaskError:
                        raise
                    except ray.exceptions.RayError as lost:
                        error = RunError(f"Ray lost {task.name} ({lost}); the same command resumes")
                    if error:
                        raise error
                    report(task.part.count)
        finally:
            for reference in running:
                ray.cancel(reference, force=True)
        return [results[task.name] for task in tasks]
