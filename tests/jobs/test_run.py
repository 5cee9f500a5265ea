"""Rejects, resuming and output folders, shown on ingest since it is quick."""

import json
import shutil

import pytest

from mmprep import storage
from mmprep.errors import RunError, SettingsError
from mmprep.ingest.readers import stream
from mmprep.ingest.stage import IngestStage
from mmprep.jobs.folder import OutputFolder
from mmprep.pack.stage import PackStage
from tests.support.pipeline import chat, contents, encode, ingest, pack, rejects, write_jsonl
from tests.support.samples import ingested


@pytest.fixture
def parts_run(monkeypatch):
    """Makes parts small, and lists the (number, records) of each that runs."""
    seen, run = [], IngestStage.run

    def watched(self, part, out):
        seen.append((part.number, part.count))
        run(self, part, out)

    monkeypatch.setattr(stream, "BLOCK_BYTES", 2000)
    monkeypatch.setattr(IngestStage, "run", watched)
    return seen


def data(tmp_path, total, is_bad=lambda i: False):
    rows = [chat([("image", "no.jpg")] if is_bad(i) else "q", "a", id=i) for i in range(total)]
    return write_jsonl(tmp_path / "data.jsonl", rows)


@pytest.mark.parametrize(
    ("total", "bad", "passes"),
    [(12, 10, True), (200, 11, False), (220, 11, True), (3, 3, False), (0, 0, False)],
)
def test_a_run_fails_only_by_the_rule(total, bad, passes, tmp_path):
    file, out = data(tmp_path, total, lambda i: i < bad), tmp_path / "out"
    if passes:
        counts = ingest(file, out).counts
        assert (counts.read, counts.kept, counts.rejected) == (total, total - bad, bad)
    else:
        with pytest.raises(RunError):
            ingest(file, out)
    assert (out / "manifest.json").exists() == passes
    assert [reject["record"] for reject in rejects(out)] == list(range(1, bad + 1))


@pytest.mark.parametrize("overwrite", [False, True])
def test_accepting_more_rejects_redoes_nothing(overwrite, tmp_path, parts_run):
    file = data(tmp_path, 100, lambda i: i % 5 == 0)
    with pytest.raises(RunError, match=r"20 of 100 .* --max-rejects 0\.2,"):
        ingest(file, tmp_path / "out")
    with pytest.raises(SettingsError, match="unfinished"):
        encode(tmp_path / "out", tmp_path / "encoded", model="unused")
    parts_run.clear()
    assert ingest(file, tmp_path / "out", max_rejects=0.2, overwrite=overwrite).counts.kept == 80
    assert parts_run == []


@pytest.mark.slow
def test_the_probe_finds_a_fault_late_in_the_input_and_leaves_nothing_in_the_way(
    tmp_path, parts_run
):
    file = data(tmp_path, 4000, lambda i: i >= 3000)
    with pytest.raises(RunError, match=r"50 of 200 probed(.|\n)*--media-root"):
        ingest(file, tmp_path / "out")
    assert sum(count for _, count in parts_run) == 200
    (tmp_path / "media").mkdir()
    (tmp_path / "media" / "no.jpg").touch()
    assert ingest(file, tmp_path / "out", media_root=[str(tmp_path / "media")]).counts.kept == 4000


def test_the_probe_passes_a_corpus_just_within_bounds(tmp_path):
    counts = ingest(data(tmp_path, 4000, lambda i: i % 20 == 0), tmp_path / "out").counts
    assert (counts.read, counts.rejected) == (4000, 200)


@pytest.mark.parametrize("workers", [1, 2])
def test_strict_stops_at_the_first_reject(workers, tmp_path, parts_run):
    file = data(tmp_path, 100, lambda i: i == 3)
    with pytest.raises(RunError, match=r"--strict(.|\n)*data\.jsonl:4"):
        ingest(file, tmp_path / "out", strict=True, workers=workers)
    assert len(parts_run) <= 1
    assert len(rejects(tmp_path / "out")) == 1
    ingest(file, tmp_path / "out")
    with pytest.raises(RunError, match="--strict"):
        ingest(file, tmp_path / "out", strict=True)


def test_mended_media_is_tried_again(tmp_path):
    for name, overwrite, bad in (("some", True, 20), ("all", False, 40)):
        folder = tmp_path / name
        folder.mkdir()
        file = data(folder, 40, lambda i, bad=bad: i < bad)
        with pytest.raises(RunError):
            ingest(file, folder / "out")
        (folder / "no.jpg").touch()
        assert ingest(file, folder / "out", overwrite=overwrite).counts.kept == 40


def test_files_in_another_order_are_another_job(tmp_path):
    files = [write_jsonl(tmp_path / "a.jsonl", [chat("q", "a")]), data(tmp_path, 3, bool)]
    with pytest.raises(RunError):
        ingest(files, tmp_path / "out", strict=True)
    with pytest.raises(SettingsError, match="the annotations changed"):
        ingest(files[::-1], tmp_path / "out")


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_run_stopped_at_any_rename_resumes_to_the_same_bytes(
    overwrite, tmp_path, parts_run, monkeypatch
):
    file, move, moves = data(tmp_path, 50, lambda i: i == 20), storage.move, []
    stop_at = None

    def failing(source, target):
        moves.append(target)
        if len(moves) == stop_at:
            raise KeyboardInterrupt
        move(source, target)

    monkeypatch.setattr(storage, "move", failing)
    parts = len(ingest(file, tmp_path / "whole").parts)
    assert parts > 3
    for stop_at in range(1, len(moves) + 1):
        out = tmp_path / str(stop_at)
        moves.clear()
        parts_run.clear()
        with pytest.raises(KeyboardInterrupt):
            ingest(file, out, overwrite=overwrite)
        assert not (out / "manifest.json").exists()
        ingest(file, out, overwrite=overwrite)
        assert contents(out) == contents(tmp_path / "whole")
        assert len(parts_run) <= parts + 1


def test_a_current_output_is_left_alone_wherever_it_lies(tmp_path, parts_run):
    file = data(tmp_path, 50)
    first = ingest(file, tmp_path / "out")
    shutil.move(tmp_path / "out", tmp_path / "moved")
    parts_run.clear()
    assert ingest(file, tmp_path / "moved") == first
    assert parts_run == []
    (tmp_path / "moved" / first.parts[1].name).unlink()
    with pytest.raises(RunError, match=f"{first.parts[1].name} is missing"):
        ingest(file, tmp_path / "moved")


def test_changes_need_overwrite_which_removes_only_our_files(tmp_path, parts_run):
    out = tmp_path / "out"
    ingest(data(tmp_path, 50), out)
    (out / "notes.txt").write_text("mine")
    with pytest.raises(SettingsError, match=r'--format was not set and is now "messages"'):
        ingest(data(tmp_path, 50), out, format="messages")
    with pytest.raises(SettingsError, match=r"the annotations changed.*--overwrite"):
        ingest(data(tmp_path, 5), out)
    ingest(data(tmp_path, 5), out, overwrite=True)
    ours = {"manifest.json", "rejects.jsonl", "samples-000000.parquet"}
    assert contents(out).keys() == {"notes.txt", *ours}


@pytest.mark.parametrize("name", ["manifest.json", "rejects.jsonl", "samples-000000.parquet"])
def test_somebody_elses_file_is_never_replaced(name, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("{}")
    with pytest.raises(SettingsError, match=name):
        ingest(data(tmp_path, 5), tmp_path / "out", overwrite=True)
    assert contents(tmp_path / "out") == {name: b"{}"}


def test_a_stage_never_overwrites_its_own_input(corpus, tmp_path):
    copy = shutil.copytree(corpus, tmp_path / "encoded")
    with pytest.raises(SettingsError, match="is the output of `mmprep encode`"):
        pack(copy, copy, seq_len=256, overwrite=True)
    assert contents(copy) == contents(corpus)


def test_a_folder_in_use_is_refused(tmp_path):
    (tmp_path / "out").mkdir()
    with OutputFolder(str(tmp_path / "out")).locked(), pytest.raises(RunError, match="another run"):
        ingest(data(tmp_path, 5), tmp_path / "out")


@pytest.mark.parametrize(
    ("change", "refusal"),
    [({"later": 1}, None), ({"format": 2}, "format 2"), ({"requires": ["warp"]}, "needs warp")],
)
def test_unknown_fields_are_ignored_and_unknown_requirements_refused(change, refusal, tmp_path):
    file, path = data(tmp_path, 5), tmp_path / "out" / "manifest.json"
    first = ingest(file, tmp_path / "out")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    if refusal:
        with pytest.raises(SettingsError, match=refusal):
            ingest(file, tmp_path / "out")
    else:
        assert ingest(file, tmp_path / "out") == first


def interrupt_at(monkeypatch, number, meanwhile=lambda: 1 / 0):
    run = IngestStage.run

    def interrupted(self, part, out):
        if part.number == number:
            monkeypatch.setattr(IngestStage, "run", run)
            meanwhile()
        run(self, part, out)

    monkeypatch.setattr(IngestStage, "run", interrupted)


def test_parts_of_another_plan_are_not_mixed_in(tmp_path, parts_run, monkeypatch):
    file = data(tmp_path, 100)
    interrupt_at(monkeypatch, 3)
    with pytest.raises(ZeroDivisionError):
        ingest(file, tmp_path / "out")
    monkeypatch.setattr(stream, "BLOCK_BYTES", 3000)
    with pytest.raises(SettingsError, match="divided the work otherwise"):
        ingest(file, tmp_path / "out")
    assert ingest(file, tmp_path / "out", overwrite=True).counts.kept == 100


def test_a_run_that_was_replaced_commits_nothing_more(tmp_path, parts_run, monkeypatch):
    other = write_jsonl(tmp_path / "other.jsonl", [chat("q", "a")])

    def take_over():
        shutil.rmtree(tmp_path / "out" / ".mmprep" / "leases")
        ingest(other, tmp_path / "out", overwrite=True)

    interrupt_at(monkeypatch, 2, take_over)
    with pytest.raises(RunError, match="not this run's any more"):
        ingest(data(tmp_path, 100), tmp_path / "out")
    ingest(other, tmp_path / "alone")
    assert contents(tmp_path / "out") == contents(tmp_path / "alone")


def test_annotations_that_change_in_mid_run_fail_it(tmp_path, parts_run, monkeypatch):
    interrupt_at(monkeypatch, 1, lambda: data(tmp_path, 101))
    with pytest.raises(RunError, match="changed while it was read"):
        ingest(data(tmp_path, 100), tmp_path / "out")


def test_overwrite_resumes_a_pack_that_stopped_while_finishing(corpus, tmp_path, monkeypatch):
    settings = {"seq_len": 256, "shard_mb": 0.2, "overwrite": True}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(PackStage, "finish", lambda *_, **__: 1 / 0)
        pack(corpus, tmp_path, **settings)
    monkeypatch.setattr(PackStage, "run", lambda *_: 1 / 0)
    assert len(pack(corpus, tmp_path, **settings).parts) > 1


def test_overwrite_spares_media_that_the_new_run_needs(tmp_path):
    samples = ingested(write_jsonl(tmp_path / "a.jsonl", [{"image": "data:,x", "text": "x"}]))
    with pytest.raises(SettingsError, match="refers to media that only"):
        ingested(write_jsonl(tmp_path / "b.jsonl", samples))
    assert (tmp_path / "out" / "media-000000.bin").exists()


def test_a_part_whose_bytes_went_with_the_power_is_made_again(tmp_path, parts_run, monkeypatch):
    file = data(tmp_path, 100)
    interrupt_at(monkeypatch, 3)
    with pytest.raises(ZeroDivisionError):
        ingest(file, tmp_path / "out")
    lost = tmp_path / "out" / "samples-000001.parquet"
    lost.write_bytes(bytes(lost.stat().st_size))
    (tmp_path / "out" / ".mmprep" / "receipts" / "part-000000.json").write_bytes(b"")
    monkeypatch.setattr("mmprep.jobs.machine.booted", lambda: float("inf"))
    parts_run.clear()
    ingest(file, tmp_path / "out")
    assert [number for number, _ in parts_run[:3]] == [0, 1, 3]
    ingest(file, tmp_path / "whole")
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")
