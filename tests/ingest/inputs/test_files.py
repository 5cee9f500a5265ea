"""Folders, globs, manifests, pipes and fractions."""

import gzip
import json

import pytest

from mmprep.errors import SettingsError
from mmprep.ingest.readers import stream
from tests.support.pipeline import command, contents, ingest, write_jsonl
from tests.support.samples import ingested, printed


def texts(samples):
    return [sample["messages"][0]["content"][-1]["text"] for sample in samples]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "set" / "sub").mkdir(parents=True)
    (tmp_path / "set" / ".cache").mkdir()
    files = [
        "01.jsonl",
        "02.jsonl",
        "sub/a [1].json",
        ".cache/x.json",
        "dataset_info.json",
        "p.json",
    ]
    for name in files:
        write_jsonl(tmp_path / "set" / name, [{"text": name}])
    for name in ("p.jpg", "q.jpg", "q.txt", "01.jsonl.gz", "classes.txt", "x.xlsx"):
        (tmp_path / "set" / name).touch()
    (tmp_path / "set" / "README.md").write_text("# A data set")
    return tmp_path / "set"


@pytest.mark.parametrize(
    ("name", "found"),
    [
        (".", ["01.jsonl", "02.jsonl", "sub/a [1].json"]),
        ("*.jsonl", ["01.jsonl", "02.jsonl"]),
        ("{01..02}.jsonl", ["01.jsonl", "02.jsonl"]),
        ("*/*a*", ["sub/a [1].json"]),
        ("sub/a [1].json", ["sub/a [1].json"]),
    ],
)
def test_names_lead_to_files_and_never_to_the_output(name, found, folder):
    for _ in range(2):
        ingest(folder / name, folder / "out")
        assert texts(printed(folder / "out")) == found


@pytest.mark.parametrize("name", ["*.csv", "{01..03}.jsonl"])
def test_a_name_that_leads_nowhere_is_refused(name, folder):
    with pytest.raises(SettingsError, match="is not a file"):
        ingested(folder / name)


def test_a_manifest_gives_each_file_its_own_root_in_order(tmp_path):
    for name in ("b", "a"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "v.mp4").touch()
        (tmp_path / f"{name}.json").write_text(json.dumps([{"path": "v.mp4", "cap": [name]}]))
    manifest = tmp_path / "data.txt"
    manifest.write_text(f"b,b.json\r\n\r\n/old/a, {tmp_path}/a.json\r\n")
    found = ingested(manifest, redirect=f"/old={tmp_path}", format="combine")
    paths = [sample["messages"][0]["content"][0]["path"] for sample in found]
    assert (texts(found), paths) == (["b", "a"], [f"{tmp_path}/{n}/v.mp4" for n in "ba"])
    assert ingest(tmp_path, tmp_path / "all", redirect=f"/old={tmp_path}").counts.read == 2
    manifest.write_text("b,b.json\nb,gone.json")
    with pytest.raises(SettingsError, match=r"data\.txt:2 lists gone\.json"):
        ingested(manifest)


def test_fractions_divide_the_records_of_all_files_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "BLOCK_BYTES", 40)
    (tmp_path / "a.txt").write_text("\n\n".join(map(str, range(40))))
    (tmp_path / "b.json").write_text(json.dumps([{"text": str(i)} for i in range(40, 100)]))
    files = [tmp_path / "a.txt", tmp_path / "b.json"]
    for fraction, start, end in [("0.29", 0, 29), ("0.29:2/3", 29, 66), ("2/3,1", 66, 100)]:
        counts = ingest(files, tmp_path / "out", fraction=fraction, overwrite=True).counts
        assert texts(printed(tmp_path / "out")) == [str(i) for i in range(start, end)]
        assert (counts.read, counts.unselected) == (100, 100 - (end - start))
    ingest(files, tmp_path / "out", fraction="0.38:1", limit=3, overwrite=True)
    assert texts(printed(tmp_path / "out")) == ["38", "39", "40"]
    with pytest.raises(SettingsError, match="--fraction"):
        ingest(files, tmp_path / "out", fraction="0.5:0.2")


def test_workers_share_a_compressed_file_and_give_the_same_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "BLOCK_BYTES", 1 << 15)
    lines = (json.dumps({"text": f"é{i}", "image": f"data:,{i % 7}"}) for i in range(3000))
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress("\n".join(lines).encode("utf-16")))
    for workers in (1, 2):
        manifest = ingest(tmp_path / "a.jsonl.gz", tmp_path / str(workers), workers=workers)
    assert len(manifest.parts) > 4
    assert contents(tmp_path / "1") == contents(tmp_path / "2")
    assert texts(printed(tmp_path / "2")) == [f"é{i}" for i in range(3000)]


@pytest.mark.parametrize("name", ["-", "/dev/stdin"])
def test_a_pipe_is_read_and_leaves_nothing_behind(name, tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    (tmp_path / "a.jpg").touch()
    lines = '{"image": "a.jpg", "text": "x"}\n{"image": "b.jpg", "text": "y"}\n'
    result = command("ingest", name, "-o", "out", input=lines, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert f"such as {name}:2: no file at {tmp_path}/b.jpg" in result.stderr
    assert texts(printed(tmp_path / "out")) == ["x"]
    assert not list((tmp_path / "scratch").iterdir())


def test_files_that_give_no_record_are_counted(folder):
    (folder / "03.jsonl").touch()
    assert ingest(folder, folder / "out").notes == {
        f"file(s) without any record, such as {folder}/03.jsonl": 1,
        f"file(s) not read, such as {folder}/p.json": 5,
    }
