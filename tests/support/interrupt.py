"""Stops a stage at random moments, and runs it again until it finishes.

`python -m tests.support.interrupt STAGE.pickle FOLDER TRIALS` leaves each trial's output in a
numbered folder, and prints for each how often it was stopped and how many parts it began. Each run
is a fork of this process, which spares the imports.
"""

import errno
import json
import os
import pickle
import random
import signal
import sys
from pathlib import Path

from mmprep import storage
from mmprep.jobs.options import RunOptions
from mmprep.jobs.run import run_stage

CHANGES = {"os.rename", "os.remove", "os.mkdir", "os.rmdir", "write"}


def run(stage, out, how, moment, overwrite):
    """In a child. A moment is one change to the disk, or the middle of a write."""
    seen, write, run_part = 0, storage.Writer.write, type(stage).run

    def count(event, _):
        nonlocal seen
        if event in CHANGES and (seen := seen + 1) >= moment:
            if how == "full" and event in ("write", "os.mkdir"):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if how != "full" and seen == moment:
                signal.raise_signal(signal.SIGKILL if how == "kill" else signal.SIGINT)

    def halves(self, data):
        write(self, data[: len(data) // 2])
        self._file.flush()
        count("write", None)
        write(self, data[len(data) // 2 :])

    def logged(self, part, output):
        with open(f"{out}.log", "a") as log:
            log.write(".")
        run_part(self, part, output)

    storage.Writer.write, type(stage).run = halves, logged
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.addaudithook(count)
    try:
        run_stage(stage, out, RunOptions(engine="in-process", overwrite=overwrite))
    except KeyboardInterrupt:
        os._exit(1)
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        os._exit(1)
    Path(f"{out}.moments").write_text(str(seen))
    os._exit(0)


def finishes(*arguments):
    if not (child := os.fork()):
        try:
            run(*arguments)
        except BaseException as error:
            sys.excepthook(type(error), error, error.__traceback__)
        os._exit(2)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, 1, -signal.SIGKILL), arguments
    return status == 0


def main(pickled, folder, trials):
    stage, draw, never = pickle.loads(Path(pickled).read_bytes()), random.Random(0), float("inf")
    stage.plan()  # For what it imports.
    os.fsync = lambda _: None  # It guards against losing the machine, not the process.
    assert finishes(stage, f"{folder}/whole", "kill", never, False)
    moments = int(Path(f"{folder}/whole.moments").read_text())
    for trial in range(int(trials)):
        out, stops = f"{folder}/{trial}", 0
        how = ("kill", "kill", "interrupt", "full")[trial % 4]
        # Beginning and finishing take few moments, so they get extra draws.
        early, late = draw.randint(1, 20), moments - draw.randint(0, 40)
        for moment in draw.choice([early, late, draw.randint(1, moments)]), draw.randint(1, 60):
            stops += not finishes(stage, out, how, moment, False)
        assert finishes(stage, out, how, never, False)
        print(
            json.dumps({"stops": stops, "begun": len(Path(f"{out}.log").read_text())}), flush=True
        )
        if trial % 3 == 0:  # Then once more, while it replaces its own output.
            assert not finishes(stage, out, how, draw.randint(1, 50), True)
            assert finishes(stage, out, how, never, True)


if __name__ == "__main__":
    main(*sys.argv[1:])
