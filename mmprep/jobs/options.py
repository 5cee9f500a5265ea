"""How a stage is run. Unless a sample passes a limit, none of this changes the bytes it writes."""

from functools import cache
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta

from mmprep.errors import SettingsError
from mmprep.jobs import machine
from mmprep.settings import Settings

LIMITS = ("time_limit", "memory_limit")
ENCODE_ONLY = (*LIMITS, "check_disk", "reuse")
"""Only `encode` runs decoders, and writes far more than it reads."""
_MOST_GIGABYTES = 16


class WorkerLimits(NamedTuple):
    """Of a worker while it is at one record."""

    seconds: float
    gigabytes: float | None

    def memory(self) -> float:
        """In gigabytes. The default is that of the machine that asks, not of a cluster's driver."""
        return self.gigabytes or _usual_gigabytes()


@cache
def _usual_gigabytes() -> float:
    return min(_MOST_GIGABYTES, 0.75e-9 * machine.memory_bytes())


class RunOptions(Settings, frozen=True, kw_only=True):
    workers: Annotated[
        int, Meta(ge=0, description="Worker processes; 0 means one for each available core.")
    ] = 0
    engine: Annotated[
        Literal["local", "ray", "in-process"],
        Meta(
            description="Run the parts in workers here, on a Ray cluster, or in this very process, "
            "as for a debugger."
        ),
    ] = "local"
    max_rejects: Annotated[
        float,
        Meta(ge=0, le=1, description="Fail if over ten records and over this share are rejected."),
    ] = 0.05
    strict: Annotated[bool, Meta(description="Stop at the first rejected record.")] = False
    overwrite: Annotated[
        bool, Meta(description="Replace an existing output. Only mmprep's own files are removed.")
    ] = False
    reuse: Annotated[
        bool, Meta(description="Take over the samples and media that the output has already.")
    ] = True
    time_limit: Annotated[
        float,
        Meta(gt=0, description="Seconds that one sample may take, besides waiting for files."),
    ] = 600.0
    memory_limit: Annotated[
        Annotated[float, Meta(gt=0)] | None,
        Meta(description="Gigabytes that a worker may hold; by default 16, or 3/4 of all memory."),
    ] = None
    retry_rejects: Annotated[
        bool,
        Meta(
            description="Try again what timed out, crashed, ran out of memory or was unreachable."
        ),
    ] = False
    check_disk: Annotated[
        bool, Meta(description="Stop at the start if the output is unlikely to fit on the disk.")
    ] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.engine == "in-process":
            unwatched = [*LIMITS, *["workers"] * (self.workers > 1)]
            self.refuse(dict.fromkeys(unwatched, "--engine in-process, which starts no worker"))

    def worker_count(self) -> int:
        return self.workers or machine.cores()

    def limits(self) -> WorkerLimits:
        return WorkerLimits(self.time_limit, self.memory_limit)


class ArrayStep(Settings, frozen=True, kw_only=True):
    """Which step of a job array this is. With neither flag, the run is whole."""

    plan: Annotated[
        bool, Meta(description="Only prepare the output folder, and print the number of parts.")
    ] = False
    part: Annotated[
        Annotated[str, Meta(pattern=r"^\d{1,9}/\d{1,9}$")] | None,
        Meta(description="I/N: after --plan, run only every Nth part, from part I (0 to N-1)."),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.plan and self.part:
            raise SettingsError("--plan and --part are separate steps; give one")
        if self.part and (share := self.share())[0] >= share[1]:
            raise SettingsError(f"--part {self.part} counts from 0; give I from 0 to below N")

    def share(self) -> tuple[int, int]:
        index, _, count = (self.part or "0/1").partition("/")
        return int(index), int(count)
