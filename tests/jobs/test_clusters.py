"""Job arrays and Ray give the bytes of a local run."""

import os
import pickle
import subprocess
import sys

import pytest

from mmprep.errors import RunError
from mmprep.jobs.folder import OutputFolder
from mmprep.jobs.options import RunOptions
from mmprep.jobs.run import plan_stage, run_stage
from mmprep.storage import locks
from tests.support.pipeline import ROOT, command, contents
from tests.support.stages import PACKING

pytestmark = pytest.mark.slow

# Runs the example's tasks side by side, and its last step once they have ended.
SBATCH = """#!/usr/bin/env bash
for word; do case $word in --array=*) last=${word##*-};; --wrap=*) line=${word#--wrap=};; esac; done
# The plan is the first job, and nothing has run before it. The others wait for it.
case $line in *--plan) [ ! -e "$OUT" ];; *) [[ $* = *--dependency=afterok:16* ]];; esac || exit
if [ -z "$last" ]; then sh -c "$line" >&2 && echo 16; exit; fi
for i in $(seq 0 "$last"); do SLURM_ARRAY_TASK_ID=$i sh -c "$line" >&2 & tasks="$tasks $!"; done
for task in $tasks; do wait "$task" || exit; done
ls "$OUT" > "$OUT.before"
echo 17
"""


def arguments(name, stages):
    folder = stages[name][1].parent
    if name == "ingest":
        return [name, folder / "*.jsonl"]
    if name == "encode":
        return [name, folder / "ingest", "--model", stages[name][0].settings.model]
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in PACKING.items()]
    return [name, folder / "encode", *flags]


@pytest.mark.long
def test_separate_processes_share_the_encoding(stages, tmp_path):
    stage, undisturbed = stages["encode"]
    here = RunOptions(engine="in-process")  # Nothing is left for workers to do here.
    assert plan_stage(stage, str(tmp_path), here) == 6
    line = [sys.executable, "-m", "mmprep", *arguments("encode", stages), "-o", tmp_path]
    tasks = [subprocess.Popen([*line, "--workers=1", f"--part={i}/2"]) for i in range(2)]
    assert [task.wait() for task in tasks] == [0, 0]
    assert len(list(tmp_path.glob("part-*.bin"))) == 6
    run_stage(stage, str(tmp_path), here)
    assert contents(tmp_path) == contents(undisturbed)


@pytest.mark.parametrize("name", ["ingest", "pack"])
@pytest.mark.long
def test_the_slurm_example_runs_separate_processes(name, stages, tmp_path):
    (tmp_path / "sbatch").write_text(SBATCH)
    (tmp_path / "sbatch").chmod(0o755)
    out = tmp_path / "my out"
    path = os.pathsep.join([str(tmp_path), os.path.dirname(sys.executable), os.environ["PATH"]])
    line = [ROOT / "examples" / "slurm.sh", "2", *arguments(name, stages), "-o", out]
    subprocess.run([*line, "--workers=1"], env={**os.environ, "PATH": path, "OUT": out}, check=True)
    whole = contents(stages[name][1])
    assert contents(out) == whole
    made_by_tasks = (tmp_path / "my out.before").read_text().split()
    assert {n for n in whole if n.endswith((".tar", ".bin", ".parquet")) and "/" not in n} <= set(
        made_by_tasks
    )
    assert "manifest.json" not in made_by_tasks


def test_a_share_needs_its_plan_and_the_last_step_does_what_is_left(stages, tmp_path):
    line = [*arguments("ingest", stages), "-o", tmp_path]
    assert "with --plan first" in command(*line, "--part", "0/2").stderr
    assert command(*line, "--plan").stdout == "6\n"
    assert "--by-name was false" in command(*line, "--part", "0/2", "--by-name").stderr
    assert "counts from 0" in command(*line, "--part", "2/2").stderr
    assert command(*line, "--part", "1/2").returncode == 0
    assert sorted(path.stem[-1] for path in tmp_path.glob("samples-*")) == ["1", "3", "5"]
    assert "resuming after" in command(*line).stderr
    assert contents(tmp_path) == contents(stages["ingest"][1])


@pytest.mark.parametrize(
    ("other", "shared"), [((1, 4), True), ((0, 4), False), ((1, 3), False), ((0, 1), False)]
)
def test_only_other_shares_of_one_division_may_run_beside_a_share(other, shared, tmp_path):
    folder = OutputFolder(str(tmp_path))
    with folder.locked((0, 4)):
        try:
            with folder.locked(other):
                refused = False
        except RunError:
            refused = True
    assert refused != shared


def test_the_lease_of_another_machine_counts_while_it_is_renewed(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_system", lambda: "")
    monkeypatch.setattr(locks, "RENEW_SECONDS", 0.05)
    folder = OutputFolder(str(tmp_path))
    with folder.locked():
        with pytest.raises(RunError, match="another run"), folder.locked():
            pass
        (lease,) = tmp_path.rglob("*.json")
        left_behind = lease.read_bytes()
    lease.parent.mkdir(parents=True)
    lease.write_bytes(left_behind)
    monkeypatch.setattr(locks, "LASTS_SECONDS", 0.3)
    with folder.locked():
        assert len(list(tmp_path.rglob("*.json"))) == 2


@pytest.mark.long
def test_ray_survives_the_loss_of_a_node(stages, tmp_path):
    (tmp_path / "stages").write_bytes(pickle.dumps({name: own[0] for name, own in stages.items()}))
    line = [sys.executable, "-m", "tests.support.ray_cluster", tmp_path]
    subprocess.run(line, cwd=ROOT, check=True, timeout=400)
    assert (tmp_path / "stalled").exists()
    for name, (_, undisturbed) in stages.items():
        assert contents(tmp_path / name) == contents(undisturbed)
