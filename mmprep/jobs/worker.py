"""A worker process: `python -m mmprep.jobs.worker CONNECTION HEARTBEAT [MODULE]...`.

It receives a runner, then tasks. It sends ("progress", count), and after each task
("done", result) or ("failed", exception).
"""

import ctypes
import gc
import importlib
import mmap
import os
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection

from mmprep import storage
from mmprep.errors import RunError, SettingsError
from mmprep.format.tables import forgo_pandas
from mmprep.jobs.output import StrictStop, heartbeat

_PR_SET_PDEATHSIG = 1


def _exit_with_parent() -> None:
    os.read(0, 1)  # The parent never writes: this returns when it ends, however it ends.
    os._exit(1)


def serve(connection: Connection) -> None:
    runner = connection.recv()
    while True:
        task = connection.recv()
        try:
            result = runner(task, lambda count: connection.send(("progress", count)))
        except (RunError, SettingsError, StrictStop, OSError) as error:
            connection.send(("failed", error))
        except Exception:
            connection.send(("failed", RuntimeError(f"in a worker:\n{traceback.format_exc()}")))
        else:
            connection.send(("done", result))


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    if sys.platform == "linux":  # The thread below cannot run while a decoder holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    shared = memoryview(mmap.mmap(int(sys.argv[2]), 0)).cast("q")
    storage.watch.waiting, heartbeat.record = shared[:1], shared[1:]
    gc.disable()  # Imports make no garbage, but searching them for it takes a fifth of their time.
    for module in sys.argv[3:]:
        importlib.import_module(module)
    forgo_pandas()
    gc.freeze()
    gc.set_threshold(10_000)
    gc.enable()
    try:
        serve(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        os._exit(1)


if __name__ == "__main__":
    main()
