"""Is this output current? One pure function decides, for commands, recipes and dry runs alike."""

from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal

from mmprep import storage
from mmprep.format.manifest import Counts, Manifest
from mmprep.format.rejects import REJECTS, RETRIED, read_rejects
from mmprep.jobs.folder import Job, OutputFolder
from mmprep.jobs.options import RunOptions
from mmprep.jobs.stage import Stage
from mmprep.jobs.tally import Tally, Totals, failure_reason

_OF_MEDIA = frozenset(("missing_media", "truncated_media", "bad_media"))


@dataclass(frozen=True)
class FolderState:
    """What an output folder holds."""

    job: Job | None = None
    """The one that last wrote there, finished or not."""
    manifest: Manifest | None = None
    has_work: bool = False
    """Whether clearing the folder would lose a kept record."""
    lacks_files: bool = False
    """Of those that the manifest lists, or else it lists them wrongly."""
    other_plan: bool = False
    """Whether its unfinished parts were divided otherwise than this run's."""
    failed: Counts | None = None
    """Of a run that its rejects stopped."""
    mended: bool = False
    """Whether media for which it rejected records may have been restored, if that was asked."""
    relabelled: Manifest | None = None
    """The new job's manifest, if that job would write the same files as the old one did."""


@dataclass(frozen=True)
class Status:
    action: Literal["keep", "relabel", "make", "resume", "replace"]
    """`relabel` writes only the manifest. `replace` loses work, which `make` does not."""
    why: str


def status_of(job: Job, state: FolderState, options: RunOptions, keep_current: bool) -> Status:
    """With `keep_current`, `options.overwrite` spares an output that this job would repeat."""

    def afresh(why: str) -> Status:
        return Status("replace", why) if state.has_work else Status("make", "it is not there yet")

    cold = job.stage == "encode" and not options.reuse
    if state.job != job:
        if keep_current and state.relabelled and not cold:
            return Status("relabel", "it has no media to which the changed budgets apply")
        return afresh(job.difference(state.job) if state.job else "")
    if state.manifest is None:
        if state.other_plan:
            return afresh(job.difference(job))
        # If its rejects would stop it again, only another look at the media can help.
        fails_again = state.failed and failure_reason(state.failed, options)
        if fails_again and (options.overwrite or not state.has_work):
            return afresh("too many of its records were rejected")
        return Status("resume", "it is unfinished")
    if cold:
        return afresh("--no-reuse is given")
    if options.overwrite and not keep_current:
        return afresh("--overwrite is given")
    # Media is no part of ingest's job, so only the user can tell that missing files have come.
    if _asks_for_media(options) and state.mended:
        return afresh("its missing or damaged media is looked at again")
    if options.retry_rejects and RETRIED & state.manifest.reasons.keys():
        return Status("resume", "it has rejects to try again")
    if state.lacks_files:
        return afresh("files are missing from it")
    return Status("keep", "it is current")


def _asks_for_media(options: RunOptions) -> bool:
    return options.retry_rejects and options.overwrite


def read_state(
    folder: OutputFolder,
    stage: Stage[Any, Any],
    job: Job,
    options: RunOptions,
    planned: Tally | None = None,
) -> FolderState:
    """`planned` are the records that the stage's plan settled, if it has been planned."""
    old, manifest = folder.job(), folder.manifest()
    if manifest and folder.outer:
        return FolderState(old, None, True)  # It has yet to be put in its place.
    if manifest:
        lacks_files = not folder.holds(manifest.parts + manifest.indexes)
        lacks_files |= bool(manifest.contradiction())
        relabelled = None if lacks_files or old == job else stage.relabelled(manifest)
        mended = False
        if _asks_for_media(options) and old == job and _OF_MEDIA & manifest.reasons.keys():
            rejects = (r for r in read_rejects(folder.root) if r.reason in _OF_MEDIA)
            mended = stage.may_be_mended(folder.root, rejects)
        return FolderState(old, manifest, True, lacks_files, mended=mended, relabelled=relabelled)
    failed = None
    if old == job and storage.exists(folder.path(REJECTS)):
        tallies = (receipt.tally for _, receipt in folder.receipts())
        failed = Totals(chain([planned or Tally()], tallies)).counts
    other_plan = planned is not None and not folder.bears_stamp()
    return FolderState(old, None, folder.holds_work(), other_plan=other_plan, failed=failed)


def output_status(stage: Stage[Any, Any], output: str, options: RunOptions) -> Status:
    """For a recipe, which asks before it plans a stage or starts its workers."""
    job = Job.of(stage, output := storage.absolute(output), options)
    folder = OutputFolder.of(output, stage, job).working_on(job)
    return status_of(job, read_state(folder, stage, job, options), options, keep_current=True)
