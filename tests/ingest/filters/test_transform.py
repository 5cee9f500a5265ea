"""--transform, by itself and in recipes."""

import pickle
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mmprep.errors import SettingsError
from mmprep.ingest.filters.transform import RecordTransform
from mmprep.recipe import load_recipe
from tests.support.pipeline import ROOT, ingest, rejects, write_jsonl
from tests.support.samples import printed

CODE = """\
import numpy as np

def fix(record):
    if record["n"] == 2:
        return None
    return {"text": record["body"].upper(), "share": np.float32(6 / record["n"])}
"""


def texts(folder):
    return [sample["messages"][0]["content"][0]["text"] for sample in printed(folder)]


@pytest.fixture
def code(tmp_path):
    records = [{"n": n, "body": body} for n, body in ((1, "a"), (2, "b"), (0, "c"), (3, "d"))]
    write_jsonl(tmp_path / "data.jsonl", records)
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "data.parquet")
    (tmp_path / "own.py").write_text(CODE)
    return tmp_path / "own.py"


@pytest.mark.parametrize("name", ["data.jsonl", "data.parquet"])
def test_records_are_changed_left_out_or_rejected_with_both_lines(tmp_path, code, name):
    settings = {"transform": f"{code}:fix", "where": "share > 2", "max_rejects": 1}
    manifest = ingest(tmp_path / name, tmp_path / "out", dedup=True, **settings)
    assert texts(tmp_path / "out") == ["A"]
    assert (manifest.counts.unselected, manifest.notes["left out by --transform"]) == (2, 1)
    (reject,) = rejects(tmp_path / "out")
    assert reject["record"] == 3 and "own.py:6 raised ZeroDivisionError" in reject["message"]


def test_an_edited_function_makes_the_output_stale(tmp_path, code):
    settings = {"transform": f"{code}:fix", "limit": 1}
    ingest(tmp_path / "data.jsonl", tmp_path / "out", **settings)
    code.write_text(CODE.replace("upper()", "center(3, '-')"))
    with pytest.raises(SettingsError, match="transform"):
        ingest(tmp_path / "data.jsonl", tmp_path / "out", **settings)
    ingest(tmp_path / "data.jsonl", tmp_path / "out", overwrite=True, **settings)
    assert texts(tmp_path / "out") == ["-a-"]


@pytest.mark.long
def test_ray_gives_the_same_samples(tmp_path, code):
    program = """
import sys, pathlib, mmprep.api, tests.support.ray_cluster as ray
with ray.cluster_on_loopback(folder := pathlib.Path(sys.argv[1])):
    mmprep.api.ingest(folder / "data.jsonl", folder / "ray", transform=sys.argv[2], engine="ray")
"""
    subprocess.run([sys.executable, "-c", program, tmp_path, f"{code}:fix"], check=True, cwd=ROOT)
    assert texts(tmp_path / "ray") == ["A", "D"]


def test_a_worker_needs_no_file(code):
    sent = pickle.dumps(RecordTransform(str(code), "fix", CODE.encode() + b"# Never loaded."))
    code.unlink()
    assert pickle.loads(sent)({"n": 3, "body": "x"}) == {"text": "X", "share": 2}


@pytest.mark.parametrize(
    ("text", "source", "message"),
    [
        ("own.py", CODE, "is not FILE.py:FUNCTION"),
        ("none.py:fix", CODE, "is not a file"),
        ("own.py:fox", CODE, "did you mean 'fix'"),
        ("own.py:fix", "\nimport not_installed", "own.py:2 raised ModuleNotFoundError"),
    ],
)
def test_a_wrong_function_stops_the_run(tmp_path, code, text, source, message):
    code.write_text(source)
    with pytest.raises(SettingsError, match=message):
        ingest(tmp_path / "data.jsonl", tmp_path / "out", transform=f"{tmp_path}/{text}")


def test_a_recipe_runs_code_only_if_the_caller_allows_it(tmp_path, code):
    code.write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n{CODE}")
    keys = "output: o\nmodel: m\nseq_len: 8\n"
    keys += "datasets: {a: {files: data.jsonl, transform: 'own.py:fix'}}\n"
    for text, message in ((keys, "--allow-code"), (f"{keys}allow_code: true", "unknown key")):
        (tmp_path / "r.yaml").write_text(text)
        with pytest.raises(SettingsError, match=message):
            load_recipe(str(tmp_path / "r.yaml"))
    assert not (tmp_path / "ran").exists()
    (tmp_path / "r.yaml").write_text(keys)
    load_recipe(str(tmp_path / "r.yaml"), allow_code=True)
    assert (tmp_path / "ran").exists()
