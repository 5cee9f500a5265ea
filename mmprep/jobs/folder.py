"""A stage's output folder: whose it is, which parts are finished, and committing to it."""

import fnmatch
import os.path
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import msgspec

from mmprep import storage
from mmprep.errors import RunError, SettingsError
from mmprep.format.manifest import MANIFEST, File, Manifest, digest, is_whole, read_any_manifest
from mmprep.format.rejects import REJECTS
from mmprep.jobs.output import Receipt
from mmprep.jobs.stage import Stage
from mmprep.settings import flag

WORK = ".mmprep"
"""Exists while the folder is unfinished, or has rejects that may be tried again."""
_JOB = f"{WORK}/job.json"
_RECEIPTS = f"{WORK}/receipts"
_DRAFTS = f"{WORK}/drafts"
_LEASES = f"{WORK}/leases"
_STAMP = f"{WORK}/stamp"
_CLEARED = "cleared"
_FLUSH_SECONDS = 300
"""Well over the time for which a kernel holds back what was written."""


class Job(msgspec.Struct, omit_defaults=True):
    """All that decides a folder's bytes."""

    stage: str
    settings: dict[str, Any]
    inputs: dict[str, Any]
    versions: dict[str, str] = {}

    @classmethod
    def of(cls, stage: Stage[Any, Any]) -> "Job":
        return cls(
            stage.manifest_type.stage(), stage.settings.saved(), stage.inputs(), stage.versions()
        )

    def difference(self, old: "Job") -> str:
        changes = [
            f"{flag(name)} was {_show(old.settings.get(name))} and is now {_show(value)}"
            for name, value in self.settings.items()
            if old.settings.get(name) != value
        ]
        if self == old:
            return "another version of mmprep, or of its libraries, divided the work otherwise"
        if changes:
            return "; ".join(changes)
        if self.inputs == old.inputs:
            for path in (p for p, now in self.versions.items() if old.versions.get(p) != now):
                return f"{path} was modified since"
        changed = [name for name in self.inputs if old.inputs.get(name) != self.inputs[name]]
        now, before = (job.inputs.get("annotations", []) for job in (self, old))
        files = [file for file in now if file not in before]
        files += [file for file in before if file not in now]
        example = f" ({files[0][0]})" if files else ""
        return f"the {' and '.join(changed) or 'settings'} changed{example}"


def _show(value: object) -> str:
    return "not set" if value in (None, []) else msgspec.json.encode(value).decode()


@dataclass(frozen=True)
class OutputFolder:
    root: str
    stamp: str = ""
    """Of the job, its plan and mmprep's version. Only parts with one stamp may be put together."""
    defaults: dict[str, Any] = field(default_factory=dict, compare=False)
    """Of the job's settings. They stand in for those that an earlier release did not have."""
    versions: dict[str, str] = field(default_factory=dict, compare=False)
    """The job's. Where an earlier release noted none, they stand in for files that are older."""

    @classmethod
    def of(cls, root: str, stage: Stage[Any, Any], job: Job, stamp: str = "") -> "OutputFolder":
        return cls(root, stamp, stage.settings.saved_defaults(), job.versions)

    def path(self, name: str) -> str:
        return storage.join(self.root, name)

    def manifest(self) -> Manifest | None:
        return read_any_manifest(self.root) if storage.exists(self.path(MANIFEST)) else None

    def job(self) -> Job | None:
        """The job that last wrote here, finished or not."""
        if manifest := self.manifest():
            settings = self.defaults | manifest.settings
            versions = manifest.versions or self._versions_before(MANIFEST)
            return Job(manifest.stage(), settings, manifest.inputs, versions)
        if storage.exists(self.path(_JOB)):
            job = msgspec.json.decode(storage.read(self.path(_JOB)), type=Job)
            job.versions = job.versions or self._versions_before(_JOB)
            return job
        return None

    def _versions_before(self, name: str) -> dict[str, str]:
        return {
            path: version
            for path, version in self.versions.items()
            if not storage.changed_after(path, self.path(name))
        }

    def holds(self, files: Iterable[File]) -> bool:
        return all(storage.each(partial(is_whole, self.root), files, self.root))

    def holds_work(self) -> bool:
        """Whether clearing the folder would lose a kept record."""
        return self.manifest() is not None or any(receipt.parts for _, receipt in self.receipts())

    def size(self) -> int:
        """The bytes of its finished parts."""
        manifest = self.manifest()
        listings = [manifest] if manifest else [receipt for _, receipt in self.receipts()]
        return sum(file.size for listing in listings for file in listing.parts + listing.indexes)

    @contextmanager
    def locked(self, share: tuple[int, int] = (0, 1)) -> Iterator[None]:
        """Runs may share the folder if they take different shares of one division."""

        def clashes(other: str) -> bool:
            return other == claim or not other.endswith(f"/{share[1]}")

        claim = "{}/{}".format(*share)
        try:
            with storage.locked(self.path(_LEASES), claim, clashes, self.root):
                yield
        finally:
            for name in (_LEASES, WORK) if share == (0, 1) else ():
                storage.remove_if_empty(self.path(name))

    def begun(self) -> set[str]:
        """The tasks that have a receipt."""
        return {name.removesuffix(".json") for name in storage.names_in(self.path(_RECEIPTS))}

    def receipts(self) -> Iterator[tuple[str, Receipt]]:
        tasks = sorted(self.begun())
        return zip(tasks, storage.each(self._read_receipt, tasks, self.root), strict=True)

    def _read_receipt(self, task: str) -> Receipt:
        try:
            return msgspec.json.decode(storage.read(self._receipt_path(task)), type=Receipt)
        except msgspec.DecodeError:
            return Receipt()  # Lost with the power. Without a stamp, its part is done again.

    def _receipt_path(self, task: str) -> str:
        return self.path(f"{_RECEIPTS}/{task}.json")

    def receipt(self, task: str) -> Receipt | None:
        """What a part made, if it finished and its files are all here."""
        try:
            receipt = self._read_receipt(task)
        except FileNotFoundError:
            return None
        whole = all(is_whole(self.root, file) for file in receipt.parts + receipt.indexes)
        return receipt if whole and receipt.stamp == self.stamp else None

    def clear(self) -> None:
        """Remove the files that mmprep wrote here, and no others."""
        manifest = self.manifest()
        storage.remove(self.path(_STAMP))
        # Unfinish the folder first, leaving a list, in case this is interrupted.
        if old := self.job():
            self.write(_JOB, [msgspec.json.encode(Job(old.stage, {}, {}))])
        if manifest:
            self.write_receipt(_CLEARED, Receipt(indexes=manifest.parts + manifest.indexes))
            storage.remove(self.path(MANIFEST))
        for task, receipt in self.receipts():
            self.undo(task, receipt)
        storage.remove(self.path(REJECTS))
        storage.remove(self.path(_JOB))

    def undo(self, task: str, receipt: Receipt) -> None:
        paths = [self.path(file.name) for file in receipt.parts + receipt.indexes]
        list(storage.each(storage.remove, paths, self.root))
        storage.remove(self._receipt_path(task))

    def undo_unflushed(self, booted: float) -> None:
        """A machine that loses power can keep a file's name and size but not its bytes. Waiting for
        the disk after each part would halve the rate, so the last ones are checked afterwards."""
        if storage.is_remote(self.root):
            return
        times = {task: os.path.getmtime(self._receipt_path(task)) for task in self.begun()}
        last = max((time for time in times.values() if time < booted), default=0)
        for task in (task for task, time in times.items() if 0 <= last - time < _FLUSH_SECONDS):
            receipt = self._read_receipt(task)
            if not all(map(self._is_intact, receipt.parts + receipt.indexes)):
                self.undo(task, receipt)

    def _is_intact(self, file: File) -> bool:
        return is_whole(self.root, file) and storage.file_crc32(self.path(file.name)) == file.crc32

    def refuse_strangers(self, patterns: Sequence[str]) -> None:
        """In a folder that is not yet ours, a file with one of our names is somebody else's."""
        names = cache(storage.names_in)
        for pattern in (*patterns, REJECTS):
            inner, _, pattern = pattern.rpartition("/")
            for name in fnmatch.filter(names(self.path(inner)), pattern):
                raise SettingsError(
                    f"{storage.join(self.path(inner), name)} is in the way, and mmprep did not "
                    "write it; move it, or choose another output folder"
                )

    def begin(self, job: Job) -> None:
        self.write(_STAMP, [self.stamp.encode()])
        self.write(_JOB, [msgspec.json.encode(job)])

    def bears_stamp(self) -> bool:
        try:
            return storage.read(self.path(_STAMP)) == self.stamp.encode()
        except FileNotFoundError:
            return False

    def require_stamp(self) -> None:
        """A run that was suspended, or a task that outlived its driver, may have been replaced."""
        if not self.bears_stamp():
            raise RunError(
                f"{self.root} is not this run's any more, or not the same folder on every machine; "
                "see what it holds with `mmprep inspect`"
            )

    def is_untidy(self) -> bool:
        names = {f"{WORK}/{name}" for name in storage.names_in(self.path(WORK))}
        return bool(names - {_RECEIPTS})

    def tidy(self, keep_receipts: bool) -> None:
        """The job goes last: while it is there, an interrupted tidying is taken up again."""
        for name in (_DRAFTS, _LEASES) if keep_receipts else (_DRAFTS, _RECEIPTS, _LEASES):
            storage.remove_tree(self.path(name))
        storage.remove(self.path(_STAMP))
        storage.remove(self.path(_JOB))

    @contextmanager
    def drafts(self, task: str) -> Iterator[str]:
        """A local folder for files in the making. What a killed try at the task left there goes."""
        parent = self.discard_drafts(task)
        # A node that was given up for lost may still be at work on the same task.
        drafts = storage.join(parent, uuid.uuid4().hex)
        try:
            yield drafts
        finally:
            storage.remove_tree(drafts)
            storage.remove_if_empty(parent)

    def discard_drafts(self, task: str) -> str:
        """Returns where they lay."""
        parent = self.path(f"{_DRAFTS}/{task}")
        if storage.is_remote(self.root):
            parent = os.path.join(tempfile.gettempdir(), f"mmprep-{digest([parent, os.getuid()])}")
        storage.remove_tree(parent)
        return parent

    def write(self, name: str, chunks: Iterable[storage.Bytes], durable: bool = True) -> File:
        """Write a file that appears whole or not at all."""
        with self.drafts(name.replace("/", "-")) as drafts:
            with storage.Writer(draft := storage.join(drafts, "file"), durable) as file:
                for chunk in chunks:
                    file.write(chunk)
            storage.move(draft, self.path(name))
        return File(name, file.size, file.crc32)

    def write_receipt(self, task: str, receipt: Receipt, durable: bool = True) -> None:
        self.write(f"{_RECEIPTS}/{task}.json", [msgspec.json.encode(receipt)], durable)

    def commit(self, task: str, drafts: str, receipt: Receipt) -> None:
        self.require_stamp()
        receipt.stamp = self.stamp
        # The receipt goes first, so that no file of ours ever lies here unlisted. Flushing it
        # would wait for a disk that is busy with earlier parts.
        self.write_receipt(task, receipt, durable=False)
        for file in receipt.parts + receipt.indexes:
            storage.move(storage.join(drafts, file.name), self.path(file.name))
