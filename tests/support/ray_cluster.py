"""Runs stages on a real Ray cluster of two nodes on loopback, and kills one in mid-run.

`python -m tests.support.ray_cluster FOLDER` reads the pickled stages there, by name.
"""

import os
import pickle
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

from mmprep.jobs.options import RunOptions
from mmprep.jobs.run import run_stage
from tests.support.trapped import Trapped

QUICK_VERDICT = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 4,
}


NODE = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 80 << 20}


@contextmanager
def cluster_on_loopback(folder):
    """Of one node so far. It changes this process's environment."""
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Keeps every address on loopback.
        PYTHONPATH=os.pathsep.join(sys.path),
        HOME=str(folder),
    )
    # Without this file Ray asks metadata services which cloud it is in, even with reporting off.
    (folder / "ray_bootstrap_config.yaml").write_text("max_workers: 1\n")
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        cluster.add_node(**NODE, include_dashboard=False, _system_config=QUICK_VERDICT)
        os.environ["RAY_ADDRESS"] = cluster.address
        yield cluster
    finally:
        cluster.shutdown()


def main(folder):
    stages, options = pickle.loads((folder / "stages").read_bytes()), RunOptions(engine="ray")
    stages["encode"].__class__, stages["encode"].stall = Trapped, str(folder)
    with cluster_on_loopback(folder) as cluster:
        os.environ["DOOMED"] = "1"
        doomed = cluster.add_node(**NODE)
        del os.environ["DOOMED"]

        def kill():
            while not (folder / "stalled").exists():
                time.sleep(0.05)
            cluster.remove_node(doomed, allow_graceful=False)

        threading.Thread(target=kill, daemon=True).start()
        for name in ("ingest", "pack", "encode"):
            run_stage(stages[name], str(folder / name), options)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
