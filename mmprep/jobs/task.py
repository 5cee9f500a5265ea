"""Running one part. Every engine does it through `TaskRunner`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self, TypeVar

from mmprep import storage
from mmprep.errors import BadSample
from mmprep.jobs.folder import OutputFolder
from mmprep.jobs.options import WorkerLimits
from mmprep.jobs.output import PartOutput, Receipt
from mmprep.jobs.stage import Stage, StagePart

R = TypeVar("R", covariant=True)


@dataclass(frozen=True)
class Task:
    name: str
    part: StagePart
    trial: bool = False
    """Whether its files are thrown away, but for the media that the run may take over."""
    failed_records: Mapping[int, BadSample] = field(default_factory=dict)
    """By their place in the part, from 1, the records that an earlier worker did not survive."""


@dataclass(frozen=True)
class TaskRunner:
    stage: Stage[Any, Any]
    folder: OutputFolder
    strict: bool
    limits: WorkerLimits

    def __call__(self, task: Task, report: Callable[[int], None]) -> Receipt | None:
        """Commit the part. A trial returns its receipt instead."""
        storage.watch.failure = None
        with self.folder.drafts(task.name) as drafts:
            out = PartOutput(drafts, self.strict, report, task.failed_records)
            self.stage.run(task.part, out)
            storage.watch.raise_failure()
            if task.trial:
                self.folder.set_aside(drafts, out.receipt)
            else:
                self.folder.commit(task.name, drafts, out.receipt)
        out.flush_progress()
        return out.receipt if task.trial else None

    def abandon(self, task: Task) -> None:
        self.folder.discard_drafts(task.name)


class Runner(Protocol[R]):
    @property
    def limits(self) -> WorkerLimits: ...

    def __call__(self, task: Task, report: Callable[[int], None]) -> R: ...

    def abandon(self, task: Task) -> None:
        """Clear up after a worker that was stopped at it."""


class Engine(Protocol):
    def __enter__(self) -> Self: ...

    def __exit__(self, *_: object) -> None: ...

    def run(
        self, runner: TaskRunner, tasks: Sequence[Task], report: Callable[[int], None]
    ) -> list[Receipt | None]:
        """Each task's result, in the order of `tasks`."""
