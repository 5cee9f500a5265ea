"""The commands, as processes."""

import json
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from mmprep.cli.console import PlainProgress
from tests.support.media import write_image, write_video
from tests.support.pipeline import chat, command, contents, ingest, read_stored, write_jsonl


@pytest.mark.slow
@pytest.mark.long
def test_three_commands_give_the_same_bytes_with_one_worker_and_two(standin, tmp_path):
    video = write_video(tmp_path / "v.mp4", frames=12)
    records = [chat([("video", video), "What?"], "A film.")] * 14 + [
        chat([("image", write_image(tmp_path / f"{i}.jpg", 50 + i, seed=i)), "?"], f"No. {i}")
        for i in range(24)
    ]
    (tmp_path / "3.jpg").write_text("<html>")
    files = [write_jsonl(tmp_path / f"{i}.jsonl", records[i::2]) for i in range(2)]
    outputs = []
    for workers in (1, 2):
        out = tmp_path / "out"
        for arguments in (
            ["ingest", *files, "-o", out / "samples"],
            [
                "encode",
                out / "samples",
                "-o",
                out / "encoded",
                "--model",
                standin("qwen2_5_vl").path,
            ],
            ["pack", out / "encoded", "-o", out / "shards", "--seq-len", 512, "--shard-mb", 0.5],
        ):
            result = command(*arguments, "--workers", workers)
            assert (result.returncode, result.stdout) == (0, ""), result.stderr
            assert re.search(r"(\d+)/\1 \w+, [\d,.]+/s, 0:00:00 left", result.stderr)
            if arguments[0] == "encode":
                assert "38 read, 37 kept, 1 rejected" in result.stderr
                assert re.search(r"rejected 1 bad_media, such as \S+1\.jsonl:9:", result.stderr)
        outputs.append(contents(out.rename(tmp_path / f"with-{workers}")))
    assert outputs[0] == outputs[1]
    assert {"encoded/part-000003.bin", "shards/shard-000002.tar"} <= outputs[0].keys()


@pytest.mark.slow
def test_inspect_prints_any_stage(corpus, shards):
    def lines(folder, *more):
        return list(
            map(json.loads, command("inspect", folder, "--jsonl", *more).stdout.splitlines())
        )

    assert [s["id"] for s in lines(corpus.parent / "samples", "--limit", 2)] == [
        "a.b/0.x",
        "a.b/1.x",
    ]
    for folder in (corpus, shards):
        expected = [row["input_ids.npy"].tolist() for row in read_stored(folder)]
        assert [line["input_ids"] for line in lines(folder)] == expected
    assert [line["key"] for line in lines(shards)] == [
        row["__key__"] for row in read_stored(shards)
    ]
    assert "60 read, 60 kept, 0 rejected" in command("inspect", shards).stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("ingest bad.jsonl -o out", 1, "nothing was kept"),
        ("ingest absent.json -o out", 2, "absent.json is not a file"),
        ("ingest bad.jsonl -o bad.jsonl", 2, "is a file"),
        ("ingest bad.jsonl -o bad.jsonl/out", 1, "Not a directory"),
        ("ingest bad.jsonl -o out --max-rejects 5", 2, "--max-rejects cannot be 5"),
        ("ingest bad.jsonl -o out --media-rot x", 2, "--media-root"),
        ("encode . -o out --model x", 2, "has no manifest.json"),
        ("pack . -o out", 2, "--seq-len"),
        ("inspect nowhere", 2, "is not a folder"),
    ],
)
def test_failures_have_a_status_and_no_traceback(line, status, message, tmp_path):
    write_jsonl(tmp_path / "bad.jsonl", [chat([("image", "\x1b[2Jgone.jpg")], "a")])
    result = command(*line.split(), cwd=tmp_path)
    assert result.returncode == status
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert "\x1b" not in result.stderr


def test_light_commands_import_nothing_heavy(corpus, tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [chat("q", "a")])
    heavy = ["torch", "transformers", "av", "librosa"]
    for banned, arguments in (
        ([*heavy, "numpy", "pyarrow"], ["--help"]),
        (heavy, ["ingest", file, "-o", tmp_path / "samples"]),
        (heavy, ["pack", corpus, "-o", tmp_path / "shards", "--seq-len", "256"]),
    ):
        script = (
            f"import sys; sys.modules.update(dict.fromkeys({banned}))\n"
            "from mmprep.cli.app import main; main()"
        )
        subprocess.run([sys.executable, "-c", script, *arguments], check=True, capture_output=True)


def test_a_summary_cannot_be_reordered_by_the_data_that_it_quotes(tmp_path, capsys):
    marks = "\u202e\u202d\u2067\u200f\u2028"
    records = [chat("q", "a"), chat([("image", f"{marks}é.jpg")], "a")]
    manifest = ingest(write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "out")
    PlainProgress().finished(str(tmp_path / "out"), manifest, 1)
    assert r"\u202e\u202d\u2067\u200f\u2028é.jpg" in capsys.readouterr().err


def test_slow_progress_has_a_rate_and_is_said_once(monkeypatch, capsys):
    now, progress = [0.0], PlainProgress()
    monkeypatch.setattr("mmprep.cli.console.time", SimpleNamespace(monotonic=lambda: now[0]))
    progress.start("precompute", 4, 0, "samples")
    now[0] = 100.0
    progress.advance(4)
    progress.stop()
    assert capsys.readouterr().err == "precompute: 4/4 samples, 0.04/s, 0:00:00 left\n"
