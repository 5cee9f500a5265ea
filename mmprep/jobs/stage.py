"""What a stage is: `plan`, then `run` for each part, in any order and anywhere, then `finish`."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from mmprep.format.manifest import File, Manifest
from mmprep.format.rejects import Reject
from mmprep.jobs.options import RunOptions
from mmprep.jobs.output import PartOutput
from mmprep.jobs.reuse import Reuse
from mmprep.jobs.tally import Tally, Totals
from mmprep.settings import Settings


class StagePart(Protocol):
    @property
    def count(self) -> int:
        """How many of the plan's units this part holds."""


P = TypeVar("P", bound=StagePart)
M = TypeVar("M", bound=Manifest)


@dataclass(frozen=True)
class Growth:
    """For a stage whose output can be far larger than its input."""

    generous: int
    """Bytes that the output seldom passes. With less room on the disk, its size is estimated."""
    remedy: str
    """How to get a smaller output."""


@dataclass
class StagePlan(Generic[P]):
    parts: Sequence[P]
    """These follow from the inputs and settings alone, never from the number of workers."""
    unit: str
    sample: Callable[[int], Sequence[P]] | None = None
    """Gives parts that hold so many of the units, from all over the inputs, for a trial."""
    tally: Tally = field(default_factory=Tally)
    """Records whose fate planning has settled."""
    facts: dict[str, Any] = field(default_factory=dict)
    """What `finish` needs from planning."""
    growth: Growth | None = None
    is_trial: bool = False
    """Whether its parts are only those of a `sample`."""

    @property
    def count(self) -> int:
        return sum(part.count for part in self.parts)

    def digest(self) -> str:
        """Each run plans for itself, and with other libraries could plan otherwise."""
        digest, seen = hashlib.sha256(), set()
        for value in (value for part in self.parts for value in (part.count, *vars(part).values())):
            if isinstance(value, int | range):
                digest.update(f"{value};".encode())
            elif hasattr(value, "tobytes") and id(value) not in seen:  # Parts may share an array.
                seen.add(id(value))
                digest.update(value.tobytes())
        return digest.hexdigest()


class Stage(ABC, Generic[P, M]):
    """Workers receive a pickled copy, after `inputs` has been called."""

    manifest_type: type[M]
    settings: Settings
    patterns: ClassVar[tuple[str, ...]]
    """The names of the files that it writes, as glob patterns."""
    reuses: ClassVar[bool] = False
    """Whether it reads its earlier output, which must then stay until the new one is whole."""

    @property
    def name(self) -> str:
        """Of its command."""
        return self.manifest_type.stage()

    @property
    def wants_gpu(self) -> bool:
        return False

    def suited(self, options: RunOptions) -> RunOptions:
        """With defaults of its own."""
        return options

    def outlook(self) -> list[str]:
        """What the user should know before the work starts."""
        return []

    @cached_property
    def worker_imports(self) -> tuple[str, ...]:
        """Slow modules that `run` needs. With any, even a lone worker is a process apart."""
        return ()

    @abstractmethod
    def plan(self) -> StagePlan[P]: ...

    @abstractmethod
    def inputs(self) -> dict[str, Any]:
        """Digests of all that it reads. May be slow: workers start up meanwhile."""

    def prepare(self) -> None:
        """Fetch what a whole run needs. A trial goes without: its plan's `sample` fetches."""

    def versions(self) -> dict[str, str]:
        """By path, for each file whose digest covers only some of its bytes, or none."""
        return {}

    def expect(self, output: str, options: RunOptions) -> None:
        """It is told of the run before it is asked for its `inputs`."""

    def memo(self) -> bytes:
        """What the plan of a job array has learnt, for its tasks to `recall`."""
        return b""

    def recall(self, memo: bytes) -> None:
        """The memo may be another job's. With an empty one, it forgets what it has learnt."""

    def reuse(self, plan: StagePlan[P], output: str, cold: bool) -> Reuse[P]:
        return Reuse()

    @abstractmethod
    def run(self, part: P, out: PartOutput) -> None: ...

    def require_able(self) -> None:
        """A check that is too slow to make unless there is work to do."""

    def require_independent(self, output: str) -> None:
        """Raise if it reads something that replacing this earlier output would remove."""

    def relabelled(self, old: Manifest) -> M | None:
        """Its manifest, if it would write the same files as the other job that wrote `old`."""
        return None

    def may_be_mended(self, output: str, rejects: Iterable[Reject]) -> bool:
        """Whether these rejects for their media are worth making its finished output again."""
        return True

    def advice(self, plan: StagePlan[P], rejects: Iterable[Reject]) -> list[str]:
        """What would have saved the rejects, if it takes more to tell than each one's message."""
        return []

    def remarks(self, totals: Totals, probe: bool) -> list[str]:
        """What the user should know of the records that were kept, after a probe and at the end."""
        return []

    def indexes(self, parts: Sequence[File]) -> Mapping[str, bytes]:
        """Files that describe all the parts, by name."""
        return {}

    def finish(self, plan: StagePlan[P], **common: Any) -> M:
        """The manifest, from the fields that every stage has."""
        return self.manifest_type(**common)
