"""Stages that fail on purpose. Workers must be able to import them."""

import ctypes
import os
import resource
import signal
import time
from pathlib import Path

from mmprep import storage
from mmprep.ingest.stage import IngestStage
from mmprep.sample import Sample


def misbehave(how, folder):
    """Unless the file `mended` is in `folder`."""
    if (Path(folder) / "mended").exists():
        return
    if how == "hang":
        ctypes.PyDLL(None).pause()  # In C, and holding the interpreter's lock.
    elif how == "segfault":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
    elif how == "swell":
        held = bytearray(b"x") * 900_000_000
        time.sleep(len(held))
    elif how == "allocate":
        bytearray(1 << 60)
    elif how == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    elif how == "killed once" and not (Path(folder) / "killed").exists():
        (Path(folder) / "killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    elif how == "slow storage":
        storage.retry.with_retries(lambda: time.sleep(1.5), "a file")
    elif how == "bug":
        raise ZeroDivisionError("our bug")


class Faulty(IngestStage):
    """Each line of a text file names what happens at it. It writes the lines that it survives."""

    worker_imports = ("json",)

    def run(self, part, out):
        source = part.chunk.source.name
        lines = Path(source).read_text().splitlines()
        if lines == ["killed outside"]:
            misbehave("killed", os.path.dirname(source))

        def work(sample, _):
            misbehave(sample.id, os.path.dirname(source))
            return f"{sample.id}\n".encode()

        with out.open(name := f"samples-{part.number}.parquet") as file:
            for number, line in enumerate(lines, 1):
                file.write(out.attempt(Sample(line, source, number, []), work) or b"")
        if kept := out.receipt.tally.kept:
            out.list_part(name, file, kept)
