"""Taking an output folder for a run: its lock, and what becomes of whatever it already holds."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mmprep import storage
from mmprep.errors import RunError, SettingsError
from mmprep.format.manifest import MANIFEST, dump_manifest, require_whole
from mmprep.format.rejects import REJECTS, RETRIED
from mmprep.jobs.folder import Job, OutputFolder
from mmprep.jobs.options import RunOptions
from mmprep.jobs.stage import Stage
from mmprep.jobs.status import FolderState, Status, read_state, status_of
from mmprep.jobs.tally import Tally, Totals, failure_reason, rejects_error

_ROOM = 1.5
"""The free space that lets an output stay, in its own size."""


@contextmanager
def claimed(
    folder: OutputFolder,
    stage: Stage[Any, Any],
    job: Job,
    planned: Tally,
    options: RunOptions,
    keep_current: bool,
) -> Iterator[OutputFolder | None]:
    """Holds the folder, and gives the one to work in, if there is work. That may be its successor.

    A finished one may be read-only. `planned` are the records whose fate planning has settled.
    """

    def look() -> tuple[OutputFolder, FolderState, Status]:
        state = read_state(working := folder.working_on(job), stage, job, options, planned)
        return working, state, status_of(job, state, options, keep_current)

    if not folder.is_untidy() and look()[2].action == "keep":
        yield None
        return
    with folder.locked():
        folder.promote()
        working, state, status = look()
        if status.action == "relabel" and state.relabelled:
            folder.write(MANIFEST, [dump_manifest(state.relabelled)])
            working, state, status = look()
        if status.action in ("make", "replace"):
            _require_replaceable(folder, job, state, status, options)
            if state.job:
                stage.require_independent(folder.root)
                if state.manifest:
                    _require_prospect(folder, planned, options)
            stage.require_able()
            folder.discard_successor()
            working = folder.successor() if _can_stay(folder, stage) else folder
            if state.job and not working.outer:
                folder.clear()
            folder.refuse_strangers(stage.patterns)
            working.begin(job)
        elif status.action == "resume" and options.retry_rejects:
            _reopen(working, job)
        yield None if status.action == "keep" else working
        folder.promote()
        is_over = status.action == "keep" or not folder.successor().job()
        if is_over and (manifest := folder.manifest()):
            folder.tidy(manifest)


def _can_stay(folder: OutputFolder, stage: Stage[Any, Any]) -> bool:
    """Whether a finished output stays until its successor is whole.

    On object storage a large one does not, since moving it there would copy it.
    """
    if not folder.manifest():
        return False
    return stage.reuses or (storage.free_bytes(folder.root) or 0) > _ROOM * folder.size()


def _require_replaceable(
    folder: OutputFolder, job: Job, state: FolderState, status: Status, options: RunOptions
) -> None:
    if not (state.job and state.has_work):
        return
    if state.job.stage != job.stage:
        # Even with --overwrite: most likely `-o` names this run's own input by mistake.
        raise SettingsError(
            f"{folder.root} is the output of `mmprep {state.job.stage}`; choose another folder"
        )
    if not options.overwrite:
        if state.manifest and state.job == job:
            require_whole(folder.root, state.manifest)
        raise SettingsError(
            f"{folder.root} holds another run's output: {status.why}. "
            "Add --overwrite to replace it, or choose another folder"
        )


def _require_prospect(folder: OutputFolder, planned: Tally, options: RunOptions) -> None:
    """A finished output does not make way for a run whose plan already fails it."""
    totals = Totals([planned])
    if planned.rejects and (why := failure_reason(totals.counts, options)):
        raise RunError(f"{rejects_error(why, totals)}\n  {folder.root} is left as it was")


def _reopen(folder: OutputFolder, job: Job) -> None:
    """Undo the parts that have rejects to try again. A finished folder keeps receipts for this."""
    folder.begin(job)
    storage.remove(folder.path(MANIFEST))
    storage.remove(folder.path(REJECTS))
    for task, receipt in folder.receipts():
        reasons = {reject.reason for reject in receipt.tally.rejects}
        if reasons & RETRIED or receipt.stamp != folder.stamp:
            folder.undo(task, receipt)
