"""What one running part writes to."""

import time
from collections.abc import Callable, Mapping
from itertools import islice
from typing import TypeVar

from msgspec import Struct, field

from mmprep import storage
from mmprep.errors import BadSample
from mmprep.format.manifest import File
from mmprep.format.media_store import is_store_file
from mmprep.format.rejects import Reject
from mmprep.jobs.tally import Tally
from mmprep.sample import Origin, Sample

T = TypeVar("T")

_MOST_NOTES = 200


class Receipt(Struct):
    """What a part made."""

    parts: list[File] = []
    indexes: list[File] = []
    tally: Tally = field(default_factory=Tally)
    stamp: str = ""

    def own_files(self) -> list[File]:
        """Not what it added to the media store, which outlasts it."""
        return [file for file in self.parts + self.indexes if not is_store_file(file.name)]

    def store_files(self) -> list[File]:
        return [file for file in self.indexes if is_store_file(file.name)]


def draft_of(drafts: str, name: str) -> str:
    """In no inner folder, since making and removing those takes longer than a small file."""
    return storage.join(drafts, name.replace("/", "-"))


class StrictStop(Exception):
    """The first reject under --strict."""

    def __init__(self, reject: Reject) -> None:
        super().__init__(reject)
        self.reject = reject


class _Heartbeat:
    record = memoryview(bytearray(8)).cast("q")
    """Which of its part's records this process is at. A worker points it at shared memory."""


heartbeat = _Heartbeat()


def _naming_media(fault: BadSample, sample: Sample) -> BadSample:
    names = ", ".join(file.path for file in islice(sample.files(), 4))
    return BadSample(fault.reason, f"encoding {names or 'the text'} {fault}")


class PartOutput:
    """Files go to a draft folder. Those that are listed become visible once the part is whole."""

    def __init__(
        self,
        drafts: str,
        strict: bool = False,
        report: Callable[[int], None] = lambda count: None,
        failed_records: Mapping[int, BadSample] | None = None,
        durable: bool = False,
    ) -> None:
        self._failed_records, self._attempts, self._durable = failed_records or {}, 0, durable
        self.receipt = Receipt()
        self._drafts = drafts
        self._strict = strict
        self._report = report
        self._unreported = 0
        self._reported_at = 0.0

    def attempt(self, sample: Sample, work: Callable[[Sample, set[str]], T]) -> T | None:
        """Account for one sample: rejected if `work` raises `BadSample`, otherwise kept.

        `work` may add notes to the set that it is given. It may be ended at any moment, and the
        part then begins again.
        """
        self._attempts += 1
        result, notes = None, set[str]()
        try:
            if fault := self._failed_records.get(self._attempts):
                raise _naming_media(fault, sample)
            heartbeat.record[0] = self._attempts
            result = work(sample, notes)
        except BadSample as error:
            fault = error
        except Exception as error:
            # torch reports this as a RuntimeError.
            if not (isinstance(error, MemoryError) or "can't allocate memory" in str(error)):
                error.add_note(f"while working on {sample.source}:{sample.record}")
                raise
            message = "needed more memory than there is; lower the media budgets"
            fault = _naming_media(BadSample("out_of_memory", message), sample)
        finally:
            heartbeat.record[0] = 0
            storage.watch.raise_failure()
        if fault:
            self.reject(sample, fault)
        else:
            self.keep(notes)
        self.advance()
        return result

    def keep(self, notes: set[str]) -> None:
        tally = self.receipt.tally
        tally.kept += 1
        if notes:
            # Notes quote users' keys, of which each record could have its own.
            full = len(tally.notes) >= _MOST_NOTES
            tally.note(
                {n if n in tally.notes else "further kinds" for n in notes} if full else notes
            )

    def reject(self, origin: Origin, error: BadSample) -> None:
        reject = Reject.of(origin, error)
        if self._strict:
            raise StrictStop(reject) from None
        self.receipt.tally.rejects.append(reject)

    def advance(self, count: int = 1) -> None:
        """Count units of progress."""
        self._unreported += count
        if time.monotonic() - self._reported_at > 0.1:
            self.flush_progress()

    def flush_progress(self) -> None:
        self._report(self._unreported)
        self._unreported, self._reported_at = 0, time.monotonic()

    def open(self, name: str) -> storage.Writer:
        return storage.Writer(draft_of(self._drafts, name), self._durable)

    def list_part(self, name: str, written: storage.Writer, count: int) -> None:
        self.receipt.parts.append(File(name, written.size, written.crc32, count))

    def write_index(self, name: str, data: storage.Bytes) -> None:
        with self.open(name) as file:
            file.write(data)
        self.list_index(name, file)

    def list_index(self, name: str, written: storage.Writer) -> None:
        """Any file that goes with the part. It may have been opened under another name."""
        if written.path != (path := draft_of(self._drafts, name)):
            storage.move(written.path, path)
        self.receipt.indexes.append(File(name, written.size, written.crc32))
