"""A stage's output folder: whose it is, which parts are finished, and committing to it."""

import fnmatch
import os.path
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import filterfalse
from typing import Any

import msgspec

from mmprep import storage
from mmprep.errors import RunError, SettingsError
from mmprep.format.manifest import MANIFEST, File, Manifest, digest, read_any_manifest
from mmprep.format.media_store import MEDIA, is_store_file, store_files
from mmprep.format.rejects import REJECTS, RETRIED
from mmprep.jobs import machine
from mmprep.jobs.options import RunOptions
from mmprep.jobs.output import PartOutput, Receipt, draft_of
from mmprep.jobs.stage import Stage
from mmprep.settings import flag

WORK = ".mmprep"
"""Exists while the folder is unfinished, or has rejects that may be tried again."""
_JOB = f"{WORK}/job.json"
_RECEIPTS = f"{WORK}/receipts"
_DRAFTS = f"{WORK}/drafts"
_PROBED = f"{_DRAFTS}/probed"
_LEASES = f"{WORK}/leases"
_STAMP = f"{WORK}/stamp"
_NEXT = f"{WORK}/next"
"""Where an output is made that is to replace a finished one."""
_REPLACED = f"{WORK}/replaced"
_MEMO = f"{WORK}/memo"
_CLEARED = "cleared"
PROBE = "probe"
"""The name of the receipt for the media that the probe has added to the store."""
_FLUSH_SECONDS = 300
"""Well over the time for which a kernel holds back what was written."""


class Job(msgspec.Struct, omit_defaults=True):
    """All that decides a folder's bytes."""

    stage: str
    settings: dict[str, Any]
    inputs: dict[str, Any]
    versions: dict[str, str] = {}

    @classmethod
    def of(cls, stage: Stage[Any, Any], output: str, options: RunOptions) -> "Job":
        stage.expect(output, options)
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
                if self.stage == "encode":
                    return f"media files were replaced or removed since; the newest is {path}"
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
    outer: str = ""
    """The folder that this one is to replace, if any. They have their media store in common."""

    @classmethod
    def of(cls, root: str, stage: Stage[Any, Any], job: Job, stamp: str = "") -> "OutputFolder":
        return cls(root, stamp, stage.settings.saved_defaults(), job.versions)

    def path(self, name: str) -> str:
        return storage.join((is_store_file(name) and self.outer) or self.root, name)

    def successor(self) -> "OutputFolder":
        return replace(self, root=self.path(_NEXT), outer=self.root)

    def working_on(self, job: Job) -> "OutputFolder":
        """Its successor, if the job has begun there."""
        return successor if (successor := self.successor()).job() == job else self

    def promote(self) -> None:
        """Put a finished successor in its place. If this is interrupted, it is taken up again."""
        if not (manifest := (successor := self.successor()).manifest()):
            return

        def move(name: str) -> None:
            if storage.exists(successor.path(name)):
                storage.move(successor.path(name), self.path(name))

        def set_aside(path: str) -> None:
            """Until this ends there is no manifest, and deleting a large file takes long."""
            with suppress(FileNotFoundError):
                storage.move(path, successor.path(f"{_REPLACED}/{path[len(self.root) + 1 :]}"))

        storage.remove(successor.path(_JOB))
        self.clear(storage.remove if storage.is_remote(self.root) else set_aside)
        names = [file.name for file in manifest.parts + manifest.indexes]
        list(storage.each(move, [*filterfalse(is_store_file, names), REJECTS], self.root))
        move(MANIFEST)
        if RETRIED & manifest.reasons.keys():
            receipts = [f"{_RECEIPTS}/{task}.json" for task in successor.begun()]
            list(storage.each(move, receipts, self.root))

    def discard_successor(self) -> None:
        """What it has added to the media store stays."""
        self.successor().undo_unflushed(machine.booted())
        storage.remove(self.successor().path(_JOB))
        storage.remove_tree(self.path(_NEXT))

    def manifest(self) -> Manifest | None:
        return read_any_manifest(self.root) if storage.exists(self.path(MANIFEST)) else None

    def job(self) -> Job | None:
        """The job that last wrote here, finished or not."""
        if manifest := self.manifest():
            settings = self.defaults | manifest.settings
            versions = manifest.versions
            if versions is msgspec.UNSET:
                versions = self._versions_before(MANIFEST)
            return Job(manifest.stage(), settings, manifest.inputs, self.versions and versions)
        if storage.exists(self.path(_JOB)):
            job = msgspec.json.decode(storage.read(self.path(_JOB)), type=Job)
            job.versions = self.versions and (job.versions or self._versions_before(_JOB))
            return job
        return None

    def _versions_before(self, name: str) -> dict[str, str]:
        return {
            path: version
            for path, version in self.versions.items()
            if not storage.changed_after(path, self.path(name))
        }

    def holds(self, files: Iterable[File]) -> bool:
        return all(storage.each(self._is_whole, files, self.root))

    def _is_whole(self, file: File) -> bool:
        return storage.file_size(self.path(file.name)) == file.size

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
        whole = all(map(self._is_whole, receipt.own_files()))
        return receipt if whole and receipt.stamp == self.stamp else None

    def clear(self, remove: Callable[[str], None] = storage.remove) -> None:
        """Remove the files that mmprep wrote here, and no others. The media store stays."""
        self.undo_unflushed(machine.booted())
        manifest = self.manifest()
        storage.remove(self.path(_STAMP))
        # Unfinish the folder first, leaving a list, in case this is interrupted.
        if old := self.job():
            self.write(_JOB, [msgspec.json.encode(Job(old.stage, {}, {}))])
        if manifest:
            self.write_receipt(_CLEARED, Receipt(indexes=manifest.parts + manifest.indexes))
            storage.remove(self.path(MANIFEST))
        for task, receipt in self.receipts():
            self.undo(task, receipt, remove)
        storage.remove(self.path(REJECTS))
        storage.remove(self.path(_JOB))

    def undo(
        self, task: str, receipt: Receipt, remove: Callable[[str], None] = storage.remove
    ) -> None:
        paths = [self.path(file.name) for file in receipt.own_files()]
        list(storage.each(remove, paths, self.root))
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
            if damaged := list(filter(self._is_damaged, receipt.parts + receipt.indexes)):
                for file in damaged:
                    storage.remove(self.path(file.name))
                self.undo(task, receipt)

    def _is_damaged(self, file: File) -> bool:
        path = self.path(file.name)
        return storage.exists(path) and storage.file_crc32(path) != file.crc32

    def refuse_strangers(self, patterns: Sequence[str]) -> None:
        """A file with one of our names that no manifest lists is somebody else's."""
        names, ours = cache(storage.names_in), set[str]()
        if manifest := self.manifest():
            ours = {REJECTS, *(file.name for file in manifest.parts + manifest.indexes)}
        for pattern in (*patterns, REJECTS):
            inner, _, pattern = pattern.rpartition("/")
            for name in fnmatch.filter(names(self.path(inner)), pattern):
                if (found := storage.join(inner, name)) not in ours:
                    raise SettingsError(
                        f"{self.path(found)} is in the way, and mmprep did not write it; "
                        "move it, or choose another output folder"
                    )

    def begin(self, job: Job) -> None:
        self.write(_STAMP, [self.stamp.encode()])
        self.write(_JOB, [msgspec.json.encode(job)])

    def memo(self) -> bytes:
        path = self.path(_MEMO)
        return storage.read(path) if storage.exists(path) else b""

    def leave_memo(self, memo: bytes) -> None:
        self.write(_MEMO, [memo])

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

    def tidy(self, manifest: Manifest) -> None:
        """The job goes last: while it is there, an interrupted tidying is taken up again."""
        unused = set(store_files(self.root)) - {file.name for file in manifest.indexes}
        list(storage.each(storage.remove, map(self.path, sorted(unused)), self.root))
        if unused:
            storage.remove_if_empty(self.path(MEDIA))
        self.discard_successor()
        keeps_receipts = RETRIED & manifest.reasons.keys()
        for name in (_DRAFTS, _LEASES) if keeps_receipts else (_DRAFTS, _RECEIPTS, _LEASES):
            storage.remove_tree(self.path(name))
        for name in (_MEMO, _STAMP, _JOB):
            storage.remove(self.path(name))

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

    def write(self, name: str, chunks: Iterable[storage.Bytes]) -> File:
        """Write a file that appears whole or not at all."""
        with self.drafts(name.replace("/", "-")) as drafts:
            with storage.Writer(draft := storage.join(drafts, "file"), durable=True) as file:
                for chunk in chunks:
                    file.write(chunk)
            storage.move(draft, self.path(name))
        return File(name, file.size, file.crc32)

    def write_receipt(self, task: str, receipt: Receipt) -> None:
        self.write(f"{_RECEIPTS}/{task}.json", [msgspec.json.encode(receipt)])

    def commit(self, task: str, drafts: str, receipt: Receipt) -> None:
        self.require_stamp()
        receipt.stamp = self.stamp
        # The store's files need no list: whoever comes next finds them, and takes or removes them.
        self._take(drafts, receipt.store_files())
        # The receipt goes first, so that no other file of ours ever lies here unlisted. Flushing
        # it would wait for a disk that is busy with earlier parts.
        with storage.Writer(draft := storage.join(drafts, "receipt")) as file:
            file.write(msgspec.json.encode(receipt))
        storage.move(draft, self._receipt_path(task))
        self._take(drafts, receipt.own_files())

    def set_aside(self, drafts: str, trial: Receipt) -> None:
        """Its media waits apart, so that a run that the probe stops leaves the store as it was."""
        for file in trial.store_files():
            storage.move(draft_of(drafts, file.name), draft_of(self.path(_PROBED), file.name))

    def take_over(self, trials: Sequence[Receipt]) -> None:
        """What they have set aside goes into the media store, under a receipt as a part's does."""
        files = {file.name: file for trial in trials for file in trial.store_files()}
        if not files:
            return
        receipt = self.receipt(PROBE) or Receipt(stamp=self.stamp)
        receipt.indexes += files.values()
        receipt.tally.decoded += sum(trial.tally.decoded for trial in trials)
        self.write_receipt(PROBE, receipt)
        waiting = self.path(_PROBED)
        list(storage.each(lambda file: self._take(waiting, [file]), files.values(), self.root))

    def publish(self, write: Callable[[PartOutput], object]) -> list[File]:
        """Add to the media store, outside any part. What it replaces may be removed at once."""
        with self.drafts("store") as drafts:
            write(out := PartOutput(drafts, durable=True))
            self._take(drafts, out.receipt.indexes)
        return out.receipt.indexes

    def _take(self, drafts: str, files: Iterable[File]) -> None:
        for file in files:
            storage.move(draft_of(drafts, file.name), self.path(file.name))
