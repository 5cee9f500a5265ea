"""Whenever a run stops, the same command finishes it with an undisturbed run's bytes."""

import json
import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.pipeline import ROOT, command, contents, write_jsonl

pytestmark = pytest.mark.slow

TRIALS = 16


@pytest.mark.parametrize(
    "name", [*(pytest.param(n, marks=pytest.mark.long) for n in ("ingest", "encode")), "pack"]
)
def test_kills_interrupts_and_full_disks_at_random_moments(name, stages, tmp_path):
    stage, undisturbed = stages[name]
    (tmp_path / "stage").write_bytes(pickle.dumps(stage))
    line = [
        sys.executable,
        "-m",
        "tests.support.interrupt",
        tmp_path / "stage",
        tmp_path,
        str(TRIALS),
    ]
    one_thread = {**os.environ, "OMP_NUM_THREADS": "1"}
    printed = subprocess.run(line, cwd=ROOT, env=one_thread, check=True, stdout=subprocess.PIPE)
    trials, parts = list(map(json.loads, printed.stdout.splitlines())), len(stage.plan().parts)
    assert parts > 3
    assert sum(trial["stops"] for trial in trials) > TRIALS
    for number, trial in enumerate(trials):
        assert contents(tmp_path / str(number)) == contents(undisturbed)
        assert trial["begun"] <= parts + trial["stops"]


def until(condition):
    for _ in range(6000):
        if found := condition():
            return found
        time.sleep(0.01)
    raise TimeoutError


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="finds the workers in /proc")
@pytest.mark.parametrize(
    ("ending", "status"),
    [pytest.param(signal.SIGKILL, -9, marks=pytest.mark.long), (signal.SIGINT, 130)],
)
def test_a_command_holds_its_folder_and_its_workers_end_with_it(ending, status, tmp_path):
    records = [{"text": "word " * 20}] * 300
    files = [write_jsonl(tmp_path / f"{i}.jsonl", records) for i in range(40)]
    arguments = ["ingest", *files, "--workers", "2", "-o"]
    run = subprocess.Popen(
        [sys.executable, "-m", "mmprep", *arguments, tmp_path / "out"],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        until(lambda: list(tmp_path.glob("out/samples-*")))
        workers = Path(f"/proc/{run.pid}/task/{run.pid}/children").read_text().split()
        run.send_signal(signal.SIGSTOP)
        second = command(*arguments, tmp_path / "out")
        assert (second.returncode, f"(process {run.pid} " in second.stderr) == (1, True)
        run.send_signal(ending)
        run.send_signal(signal.SIGCONT)
        assert b"Traceback" not in run.communicate()[1]
    finally:
        run.kill()
    assert (run.returncode, len(workers)) == (status, 2)
    until(lambda: all(map(has_ended, workers)))
    assert "resuming after" in command(*arguments, tmp_path / "out").stderr
    command(*arguments, tmp_path / "whole")
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can end a process that hangs in C")
def test_a_worker_that_hangs_ends_with_its_parent_too(tmp_path):
    (tmp_path / "a.txt").write_text("hang\n")
    script = (
        "import sys; from mmprep.jobs.run import run_stage;"
        "from tests.support.faulty import Faulty;"
        "from mmprep.ingest.settings import IngestSettings as Settings;"
        "run_stage(Faulty([sys.argv[1] + '/a.txt'], Settings()), sys.argv[1] + '/out')"
    )
    run = subprocess.Popen([sys.executable, "-c", script, tmp_path], cwd=ROOT)
    try:
        until(lambda: list(tmp_path.glob("out/.mmprep/drafts/part-*/*/*")))
        (worker,) = Path(f"/proc/{run.pid}/task/{run.pid}/children").read_text().split()
    finally:
        run.kill()
        run.wait()
    assert until(lambda: has_ended(worker))
