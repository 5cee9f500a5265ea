"""What a worker's hang, crash or hunger costs: one sample."""

import signal
from unittest.mock import Mock

import pytest

from mmprep.encode.settings import EncodeSettings
from mmprep.errors import RunError
from mmprep.format.manifest import EncodeManifest, read_manifest
from mmprep.ingest.settings import IngestSettings
from mmprep.jobs import local_engine, machine
from mmprep.jobs.options import RunOptions
from mmprep.jobs.run import run_stage
from mmprep.verify.command import verify
from tests.support.faulty import Faulty
from tests.support.media import write_image
from tests.support.pipeline import chat, encode, ingest, read_stored, rejects, write_jsonl
from tests.support.trapped import Trapped

pytestmark = pytest.mark.slow


def run(folder, *files, **options):
    for number, lines in enumerate(files):
        (folder / f"{number}.txt").write_text("\n".join([*lines, ""]))
    stage = Faulty([str(folder / "*.txt")], IngestSettings())
    return run_stage(stage, str(folder / "out"), RunOptions(**{"workers": 2, **options}))


def test_each_fault_costs_its_own_sample_and_can_be_tried_again(tmp_path):
    faults = ["hang", "segfault", "killed", "allocate"]
    files = [["a", *faults, "b"], ["killed once", "slow storage", "c"]]
    run(tmp_path, *files, time_limit=1)
    found = [(reject["record"], reject["reason"]) for reject in rejects(tmp_path / "out")]
    assert found == [(2, "timeout"), (3, "crash"), (4, "out_of_memory"), (5, "out_of_memory")]
    first, second = (tmp_path / "out" / f"samples-{i}.parquet" for i in range(2))
    assert (first.read_text(), second.read_text().splitlines()) == ("a\nb\n", files[1])

    (tmp_path / "mended").touch()
    untouched = second.stat().st_ino
    assert run(tmp_path, *files).counts.rejected == 4
    assert run(tmp_path, *files, retry_rejects=True).counts.rejected == 0
    assert (first.read_text().splitlines(), second.stat().st_ino) == (files[0], untouched)
    assert not (tmp_path / "out" / ".mmprep").exists()


@pytest.mark.long
def test_a_sample_that_passes_the_memory_limit(tmp_path):
    assert run(tmp_path, ["a", "swell", "b"], memory_limit=0.6).counts.kept == 2
    assert "--memory-limit 0.6 GB" in rejects(tmp_path / "out")[0]["message"]


@pytest.mark.long
def test_encode_keeps_the_neighbours_of_images_whose_decoder_hangs_or_crashes(standin, tmp_path):
    names = ["first", "hang", "between", "segfault", "last"]
    files = {name: write_image(tmp_path / f"{name}.png") for name in names}
    records = [chat([("image", file)], "a", id=name) for name, file in files.items()]
    ingest(write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "samples")
    model = standin("qwen2_5_vl").path
    stage = Trapped(str(tmp_path / "samples"), EncodeSettings(model=model))
    run_stage(stage, str(tmp_path / "out"), RunOptions(time_limit=4))
    kept = [row["meta.json"]["documents"][0]["id"] for row in read_stored(tmp_path / "out")]
    assert kept == names[::2]
    for name, reason, reject in zip(
        names[1::2], ["timeout", "crash"], rejects(tmp_path / "out"), strict=True
    ):
        assert (reject["reason"], files[name] in reject["message"]) == (reason, True)

    encode(tmp_path / "samples", tmp_path / "out", model=model, retry_rejects=True)
    encode(tmp_path / "samples", tmp_path / "whole", model=model)
    ours, theirs = (read_manifest(str(tmp_path / n), EncodeManifest) for n in ("out", "whole"))
    assert (ours.parts, ours.counts) == (theirs.parts, theirs.counts)
    assert verify(str(tmp_path / "out"), print)


def test_a_bug_in_a_worker_keeps_its_traceback_and_is_no_reject(tmp_path):
    with pytest.raises(RuntimeError, match=r"faulty\.py(.|\n)*our bug\n.*0\.txt:2"):
        run(tmp_path, ["a", "bug"])
    assert not (tmp_path / "out" / "rejects.jsonl").exists()


def test_workers_that_keep_dying_at_no_sample_fail_the_run(tmp_path):
    with pytest.raises(RunError, match="part-000000 was ended by signal 9"):
        run(tmp_path, ["killed outside"])


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("3:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "200", "cpu/cpu.cfs_period_us": "100"}, 2),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 8),
    ],
)
def test_workers_follow_affinity_and_quotas(membership, files, cores, tmp_path, monkeypatch):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "_GROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.delenv("SLURM_CPUS_PER_TASK", raising=False)
    assert RunOptions().worker_count() == cores
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "2")
    assert RunOptions().worker_count() == min(cores, 2)


def test_ctrl_c_does_not_reach_a_worker_that_is_starting(tmp_path, capfd):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    worker = local_engine.WatchedWorker([])
    signal.signal(signal.SIGINT, before)
    try:
        worker._process.send_signal(signal.SIGINT)
        worker.connection.send(max)  # As its runner, which fails on a task and says so.
        worker.connection.send(None)
        assert worker.connection.recv()[0] == "failed"
    finally:
        worker.stop()
    assert capfd.readouterr().err == ""
    assert signal.SIGINT not in signal.pthread_sigmask(signal.SIG_BLOCK, [])


def test_ctrl_c_between_two_starts_ends_the_first_worker(monkeypatch):
    first = Mock()
    monkeypatch.setattr(local_engine, "WatchedWorker", Mock(side_effect=[first, KeyboardInterrupt]))
    with pytest.raises(KeyboardInterrupt):
        local_engine.LocalEngine(2, [])
    first.stop.assert_called_once()
