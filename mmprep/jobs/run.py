"""Taking a stage from its plan to its manifest, from wherever an earlier run stopped."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any, Generic

from msgspec import UNSET, structs

from mmprep import __version__, storage
from mmprep.errors import RunError, SettingsError
from mmprep.format.manifest import (
    MANIFEST,
    File,
    digest,
    dump_manifest,
    read_manifest,
    require_whole,
)
from mmprep.format.rejects import REJECTS, dump_rejects, read_rejects
from mmprep.jobs import machine
from mmprep.jobs.claim import claimed
from mmprep.jobs.folder import PROBE, Job, OutputFolder
from mmprep.jobs.local_engine import InProcessEngine, local_engine
from mmprep.jobs.options import RunOptions
from mmprep.jobs.output import Receipt, StrictStop
from mmprep.jobs.progress import Progress, format_bytes
from mmprep.jobs.reuse import Reuse
from mmprep.jobs.stage import Growth, M, Stage, StagePlan
from mmprep.jobs.tally import Tally, Totals, failure_reason, rejects_error
from mmprep.jobs.task import Engine, Task, TaskRunner

_PROBED = 200
"""Records that are tried before a run of ten times as many, to stop it early if too many fail."""
_SIZED_ONE_IN = 25
"""Of a shorter run, the records that are tried if the disk may be too small."""


def run_stage(
    stage: Stage[Any, M],
    output: str,
    options: RunOptions | None = None,
    progress: Progress | None = None,
    *,
    keep_current: bool = False,
) -> M:
    """With `keep_current`, `overwrite` spares an output that these settings and inputs made."""
    with _prepared(stage, output, options, progress) as run:
        return run.complete(output, keep_current)


def run_trial(
    stage: Stage[Any, M], output: str, records: int, progress: Progress
) -> tuple[M, float]:
    """A finished output of a few records, and how many of the whole run each one stands for."""
    whole = stage.plan()
    assert whole.sample
    records = min(records, whole.count)
    plan = replace(
        whole, parts=whole.sample(records), sample=None, tally=Tally(), growth=None, is_trial=True
    )
    options = RunOptions(engine="in-process", max_rejects=1)
    with _prepared(stage, output, options, progress, plan) as run:
        return run.complete(output, keep_current=False), whole.count / max(records, 1)


def plan_stage(
    stage: Stage[Any, Any],
    output: str,
    options: RunOptions | None = None,
    progress: Progress | None = None,
) -> int:
    """Prepare the folder for `run_share`, and try the probe. Returns the number of parts."""
    with _prepared(stage, output, options, progress) as run, run.claimed(False) as unfinished:
        if unfinished:
            run.start()
            if memo := stage.memo():
                run.folder.leave_memo(memo)
        return len(run.tasks)


def run_share(
    stage: Stage[Any, Any],
    output: str,
    share: tuple[int, int],
    options: RunOptions | None = None,
    progress: Progress | None = None,
) -> None:
    """For a `share` (I, N), run every Nth part from the Ith. `run_stage` then finishes."""
    outer = OutputFolder(storage.absolute(output))
    stage.recall(outer.successor().memo() or outer.memo())
    with _prepared(stage, output, options, progress) as run, run.folder.locked(share):
        run.folder = run.folder.working_on(run.job)
        old, finished = run.folder.job(), run.folder.manifest()
        if old != run.job or not (finished or run.folder.bears_stamp()):
            why = f"was planned otherwise: {run.job.difference(old)}" if old else "has no plan"
            raise SettingsError(f"{output} {why}; run the same command with --plan first")
        if not finished:
            mine = slice(share[0], None, share[1])
            run.work(run.pending(run.tasks[mine]), mine)


@contextmanager
def _prepared(
    stage: Stage[Any, M],
    output: str,
    options: RunOptions | None,
    progress: Progress | None,
    plan: StagePlan[Any] | None = None,
) -> Iterator["_Run[M]"]:
    started, options, root = (
        time.monotonic(),
        stage.suited(options or RunOptions()),
        storage.absolute(output),
    )
    if storage.file_size(root) is not None:
        raise SettingsError(f"the output {output} is a file; name a folder")
    if plan is None:
        stage.prepare()
        plan = stage.plan()
    with _engine(options, len(plan.parts), stage) as engine:
        job = Job.of(stage, root, options)
        stamp = digest([structs.replace(job, versions={}), plan.digest(), __version__])
        folder = OutputFolder.of(root, stage, job, stamp)
        try:
            yield _Run(stage, plan, job, folder, engine, options, progress or Progress(), started)
        finally:
            stage.recall(b"")  # The files may change before this stage is run again.


def _engine(options: RunOptions, parts: int, stage: Stage[Any, Any]) -> Engine:
    if options.engine == "ray":
        from mmprep.jobs.ray_engine import RayEngine

        return RayEngine(options.workers, stage.wants_gpu)
    if options.engine == "in-process":
        return InProcessEngine()
    return local_engine(min(options.worker_count(), parts), stage.worker_imports)


@dataclass
class _Run(Generic[M]):
    stage: Stage[Any, M]
    plan: StagePlan[Any]
    job: Job
    folder: OutputFolder
    engine: Engine
    options: RunOptions
    progress: Progress
    started: float

    def __post_init__(self) -> None:
        self.root = self.folder.root
        self.tasks = [Task(f"part-{i:06d}", part) for i, part in enumerate(self.plan.parts)]

    @cached_property
    def runner(self) -> TaskRunner:
        return TaskRunner(self.stage, self.folder, self.options.strict, self.options.limits())

    @cached_property
    def reuse(self) -> Reuse[Any]:
        return self.stage.reuse(self.plan, self.root, not self.options.reuse)

    @cached_property
    def shared(self) -> list[Task]:
        pieces = self.reuse.shared() if not self.plan.is_trial else ()
        return [Task(f"shared-{i:06d}", work) for i, work in enumerate(pieces)]

    def complete(self, name: str, keep_current: bool) -> M:
        """`name` is the output as the user spelled it."""
        seconds, remarks = None, []
        with self.claimed(keep_current) as unfinished:
            if unfinished:
                self.work(self.start(), slice(None))
                remarks = self.stage.remarks(self.finish(), probe=False)
                seconds = time.monotonic() - self.started
        manifest = self.manifest()
        self.progress.finished(name, manifest, seconds)
        self.progress.advise(remarks)
        if manifest.counts.rejected and seconds is not None:
            self.progress.advise(self.stage.advice(self.plan, read_rejects(self.folder.root)))
        return manifest

    @contextmanager
    def claimed(self, keep_current: bool) -> Iterator[bool]:
        """Says whether there is work to do. Meanwhile, `folder` is the one to do it in."""
        folder, tally = self.folder, self.plan.tally
        with claimed(folder, self.stage, self.job, tally, self.options, keep_current) as working:
            self.folder = working or folder
            yield working is not None
        self.folder = folder

    def start(self) -> list[Task]:
        """What is left to do, once nothing speaks against it."""
        if self.plan.tally.kept or self.plan.tally.rejects:
            self._judge([self.plan.tally])
        self.folder.undo_unflushed(machine.booted())
        pending = self.pending(self.tasks)
        growth, probed = self.plan.growth, self.plan.count >= 10 * _PROBED
        free = storage.free_bytes(self.folder.root) if growth and self.options.check_disk else None
        trials = []
        if len(pending) == len(self.tasks):
            self.progress.advise(self.stage.outlook())
            if probed and (trials := self._try(_PROBED)):
                totals = self._judge([trial.tally for trial in trials], probe=True)
                self.progress.advise(self.stage.remarks(totals, probe=True))
            elif growth and free is not None and free < growth.generous:
                trials = self._try(math.ceil(self.plan.count / _SIZED_ONE_IN))
        storage.remove(self.folder.path(REJECTS))  # Without a manifest, it marks a failed run.
        if growth and trials:
            self._require_room(trials, growth, free)
        self.folder.take_over(trials)
        return pending

    def _try(self, records: int) -> list[Receipt]:
        parts = self.plan.sample(records) if self.plan.sample else ()
        tasks = [Task(f"probe-{i}", part, trial=True) for i, part in enumerate(parts)]
        return list(filter(None, self.execute(tasks, tasks, " (probe)"))) if tasks else []

    def _require_room(self, trials: list[Receipt], growth: Growth, free: int | None) -> None:
        tried = sum(trial.tally.kept + len(trial.tally.rejects) for trial in trials)
        written = sum(file.size for trial in trials for file in trial.parts)
        media = (file.size for trial in trials for file in trial.store_files())
        size = (written + sum(media) * self.reuse.distinct_share()) * self.plan.count / tried
        unit, verb = self.plan.unit, "grow by" if self.folder.outer else "be"
        estimate = f"by {tried:,} of its {unit}, the output will {verb} about {format_bytes(size)}"
        if free is not None and size > free:
            raise RunError(
                f"{estimate}, but the disk of {self.root} has {format_bytes(free)} free. "
                f"{growth.remedy}, or choose another folder; --no-check-disk starts anyway"
            )
        self.progress.advise([estimate])

    def pending(self, tasks: Sequence[Task]) -> list[Task]:
        begun = self.folder.begun()
        known = [task.name for task in tasks if task.name in begun]
        found = zip(known, storage.each(self.folder.receipt, known, self.folder.root), strict=True)
        done = {name for name, receipt in found if receipt}
        return [task for task in tasks if task.name not in done]

    def work(self, pending: list[Task], share: slice) -> None:
        """The share's pieces of the shared work, and then its pending parts."""
        probed = (self.folder.receipt(PROBE) or Receipt()).indexes
        if pending and (mine := self.pending(self.shared[share])):
            self.execute(mine, self.shared[share], " (shared media)", probed)
        receipts = self._receipts(self.shared)
        unfinished = [number for number, receipt in enumerate(receipts) if not receipt]
        ready = pending
        if unfinished and share != slice(None):
            ready = [task for task in pending if not self.reuse.should_wait(task.part, unfinished)]
        made = probed + [file for receipt in receipts if receipt for file in receipt.indexes]
        self.execute(ready, self.tasks[share], made=made)
        if waiting := len(pending) - len(ready):
            self.progress.advise(
                [
                    f"{waiting:,} part(s) show media that another task decodes; run this step "
                    "again once all tasks have ended, or leave them to the last step"
                ]
            )

    def _receipts(self, tasks: Sequence[Task]) -> list[Receipt | None]:
        names = [task.name for task in tasks]
        return list(storage.each(self.folder.receipt, names, self.folder.root))

    def execute(
        self, pending: list[Task], every: list[Task], what: str = "", made: Sequence[File] = ()
    ) -> list[Receipt | None]:
        parts = self.reuse.supplied([task.part for task in pending], made)
        pending = [replace(task, part=part) for task, part in zip(pending, parts, strict=True)]
        total, left = (sum(task.part.count for task in tasks) for tasks in (every, pending))
        self.progress.start(self.stage.name + what, total, total - left, self.plan.unit)
        try:
            return self.engine.run(self.runner, pending, self.progress.advance)
        except StrictStop as stop:
            self._judge([Tally(rejects=[stop.reject])])
            raise
        finally:
            self.progress.stop()

    def _judge(self, tallies: Iterable[Tally], probe: bool = False) -> Totals:
        """Write the rejects, and stop if they are too many."""
        totals = Totals()

        def lines() -> Iterator[bytes]:
            for tally in tallies:
                totals.add(tally)
                yield dump_rejects(tally.rejects)

        self.folder.write(REJECTS, lines())
        if why := failure_reason(totals.counts, self.options, probe=probe):
            error = rejects_error(why, totals, self.folder.path(REJECTS))
            advice = self.stage.advice(self.plan, read_rejects(self.folder.root))
            raise RunError("\n  ".join([str(error), *advice]))
        return totals

    def finish(self) -> Totals:
        parts: list[File] = []
        indexes: list[File] = []

        def tallies() -> Iterator[Tally]:
            names = [task.name for task in self.tasks]
            receipts = storage.each(self.folder.receipt, names, self.folder.root)
            for name, receipt in zip(names, receipts, strict=True):
                if receipt is None:
                    raise RunError(
                        f"{name} is not in {self.folder.root}; run again. On a cluster, every "
                        "machine must see the same files at that location"
                    )
                parts.extend(receipt.parts)
                indexes.extend(receipt.indexes)
                yield receipt.tally

        self.folder.require_stamp()
        shared = list(filter(None, [self.folder.receipt(PROBE), *self._receipts(self.shared)]))
        indexes += [file for receipt in shared for file in receipt.indexes]
        totals = self._judge(chain([self.plan.tally], (r.tally for r in shared), tallies()))
        indexes = self.reuse.settled(self.folder, parts, indexes)
        contents = self.stage.indexes(parts)
        listed = [File(name, len(data), storage.crc32(data)) for name, data in contents.items()]
        self.folder.write_receipt("indexes", Receipt(indexes=listed))
        for name, data in contents.items():
            self.folder.write(name, [data])
        manifest = self.stage.finish(
            self.plan,
            version=__version__,
            settings=self.job.settings,
            inputs=self.job.inputs,
            versions=self.job.versions or UNSET,
            counts=totals.counts,
            reasons=dict(sorted(totals.reasons.items())),
            notes=dict(sorted(totals.notes.items())),
            parts=parts,
            indexes=indexes + listed,
        )
        self.folder.write(MANIFEST, [dump_manifest(manifest)])
        return totals

    def manifest(self) -> M:
        manifest = read_manifest(self.folder.root, self.stage.manifest_type)
        require_whole(self.folder.root, manifest)
        # Its share of rejects was accepted when it was finished; only --strict reopens that.
        if self.options.strict and (why := failure_reason(manifest.counts, self.options)):
            raise RunError(f"{why}; see {self.folder.path(REJECTS)}")
        return manifest
