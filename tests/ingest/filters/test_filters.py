"""--where and --dedup."""

import csv
import io
import itertools
import json
import sqlite3
import tarfile

import pytest

from mmprep.errors import BadSample, RunError, SettingsError
from mmprep.ingest.readers import stream
from mmprep.ingest.stage import IngestStage
from mmprep.inspect.summary import summarise
from mmprep.query.where import WhereFilter
from tests.support.pipeline import contents, ingest, rejects, write_jsonl
from tests.support.samples import printed

RECORD = {
    "n": 3,
    "cell": "10",
    "low": "9",
    "lang": "en",
    "yes": "True",
    "nil": None,
    "blank": "",
    "class": "A cat",
    "Odd Key": 1,
    "a/b": 2,
    "ratings": [4, None, 2],
    "narrow": [float("nan"), 0.699999988079071, 0.9],
    "big": str(2**60 + 1),
    "meta": '{"tags": ["x"]}',
    "turns": [{"from": "human"}, {"from": "gpt"}],
}


def ids(folder):
    return [sample["id"] for sample in printed(folder)]


@pytest.mark.parametrize(
    "test",
    [
        "a > 9 and b != 'x'",
        "not (a <= 2.5 or b in ('x', 'y')) or a == -1",
        "a < c and b not in ('x', 'q')",
        "a >= c or lower(b) == 'y' and a != 10",
    ],
)
def test_a_table_is_filtered_as_sqlite_would(test, tmp_path):
    rows = list(itertools.product([-1, 2.5, 9, 10], "xyY", [2, 10]))
    with sqlite3.connect(":memory:") as base:
        base.execute("create table t (id, a, b, c)")
        base.executemany("insert into t values (?,?,?,?)", [(i, *r) for i, r in enumerate(rows)])
        expected = [str(i) for (i,) in base.execute(f"select id from t where {test}")]
    with open(tmp_path / "a.csv", "w") as file:
        lines = ([i, "Hello", *row] for i, row in enumerate(rows))
        csv.writer(file).writerows([["id", "text", "a", "b", "c"], *lines])
    manifest = ingest(tmp_path / "a.csv", tmp_path / "out", where=test)
    assert ids(tmp_path / "out") == expected
    left_out = len(rows) - len(expected)
    assert (manifest.counts.read, manifest.counts.unselected) == (len(rows), left_out)
    assert f"{left_out} left out by --where {test}" in "".join(summarise("out", manifest))


@pytest.mark.parametrize(
    "test",
    [
        "1 < n <= 3 and low < cell and cell < '9' and cell == 10.0 and n == '3'",
        f"big == {2**60 + 1} and big != {2**60}",
        "min(narrow) >= 0.7 and 0.7 in narrow and max(narrow) == 0.9",
        "yes and yes == true and not nil and not(absent)",
        "nil == null and blank == '' and blank is None and absent == null and n != null",
        "not (nil < 1 or nil >= 1) and nil != 1 and len(nil) == 0 and 'x' not in nil",
        "'cat' in class and odd_key == 1 and `a/b` == 2 and lang != 'n and lang'",
        "min(ratings) == 2 and max(ratings) == 4 and len(ratings) == 3 and ratings[-1] == 2",
        "'gpt' in turns.from and turns[0]['from'] == turns.0.from and meta.tags == ['x']",
    ],
)
def test_what_holds(test):
    assert WhereFilter(test)(RECORD) and not WhereFilter(f"not ({test})")(RECORD)


@pytest.mark.parametrize(
    ("test", "words"),
    [
        ("lang > 3", "the text 'en' cannot be compared with the number 3"),
        ("ratings == 4", "the list"),
        ("ratings > ratings", "min"),
        ("lang", "not true or false"),
        ("len(n) > 1", "no length"),
        ("1 in cell", "cannot be in"),
    ],
)
def test_mixed_kinds_reject_the_record(test, words):
    with pytest.raises(BadSample, match=words):
        WhereFilter(test)(RECORD)


@pytest.mark.parametrize(
    ("test", "words"),
    [
        ("n = 3", "write =="),
        ("lenn(text) > 1", "did you mean 'len'"),
        ("__import__('os')", "no function"),
        ("text.upper() == 'A'", "no function"),
        *((test, "use fields") for test in ["", "n + 1 > 2", "[n for n in text]", "'a'.x", "n >"]),
        *((test, "no field") for test in ['"text" != "a"', "score == 0 or 1", '"score > 1"']),
        ("score > 0, score < 2", "join tests"),
        ("lambda: 1", "use fields"),
        ("f'{n}'", "use fields"),
        ("scor > 1", "did you mean 'score'"),
        ("meta.lnag == 'en'", "did you mean 'meta.lang'"),
        ("meta.lang == en", "text goes in quotes"),
    ],
)
def test_a_wrong_test_stops_before_any_work(test, words, tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [{"text": "a", "score": 1, "meta": {"lang": "en"}}])
    with pytest.raises(SettingsError, match=words):
        ingest(file, tmp_path / "out", where=test)
    assert not (tmp_path / "out").exists()


def test_a_rare_field_is_no_typing_error_and_every_record_is_counted(tmp_path):
    records = [{"text": "a"}] * 300 + [{"text": "b", "n": n} for n in (1, 2, "n/a", 3)]
    file = write_jsonl(tmp_path / "a.jsonl", records)
    counts = ingest(file, tmp_path / "out", where="n > 1", limit=303).counts
    assert (counts.read, counts.kept, counts.rejected, counts.unselected) == (304, 1, 1, 302)
    with pytest.raises(RunError, match=r"nothing was kept.*--where"):
        ingest(file, tmp_path / "none", where="text == 'c'")


def test_the_first_of_equal_records_is_kept_by_any_workers_and_after_a_stop(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "BLOCK_BYTES", 400)
    records = [{"id": str(i), "text": f"t{i * i % 37}", "n": i % 5} for i in range(90)]
    files = [write_jsonl(tmp_path / f"{i}.jsonl", records[i : i + 45]) for i in (0, 45)]
    first = {}
    for record in (record for record in records[9:] if record["n"]):
        first.setdefault(record["text"], record["id"])
    settings = {"dedup": True, "where": "n > 0", "fraction": "0.1:1", "user": ["a", "b"]}
    manifest = ingest(files, tmp_path / "one", **settings)
    assert ids(tmp_path / "one") == list(first.values())
    assert manifest.notes["left out by --dedup, as repeats"] == 65 - len(first)
    ingest(files, tmp_path / "two", workers=2, **settings)

    run = IngestStage.run
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(IngestStage, "run", lambda s, p, o: [1 / (p.number - 3), run(s, p, o)])
        ingest(files, tmp_path / "resumed", **settings)
    ingest(files, tmp_path / "resumed", **settings)
    assert (
        contents(tmp_path / "one") == contents(tmp_path / "two") == contents(tmp_path / "resumed")
    )


def test_media_is_equal_by_its_bytes_and_a_drawn_prompt_hides_no_repeat(tmp_path):
    for name, data in {"a.jpg": b"one", "copy.jpg": b"one", "b.jpg": b"two"}.items():
        (tmp_path / name).write_bytes(data)
    images = ["gone.jpg", "gone.jpg", "a.jpg", "b.jpg", "copy.jpg", "data:,one", *["a.jpg"] * 9]
    records = [{"id": str(i), "image": image, "text": "x"} for i, image in enumerate(images)]
    records += [{"id": "topic", "image": "a.jpg", "text": "x", "topic": "y"}]
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for name, data in {"k.jpg": b"two", "k.txt": b"x", "l.jpg": b"new", "l.txt": b"x"}.items():
            (info := tarfile.TarInfo(name)).size = len(data)
            tar.addfile(info, io.BytesIO(data))
    files = [write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "a.tar"]
    ingest(files, tmp_path / "out", dedup=True, user=["Say.", "Tell.\n{topic?}"])
    assert ids(tmp_path / "out") == ["2", "3", "topic", "l"]
    assert [reject["id"] for reject in rejects(tmp_path / "out")] == ["0", "1"]


def test_a_folder_from_before_a_setting_existed_is_current_unless_it_is_set(tmp_path):
    file, out = write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}]), tmp_path / "out"
    ingest(file, out)
    manifest = json.loads((out / "manifest.json").read_text())
    del manifest["settings"]["dedup"], manifest["settings"]["where"]
    (out / "manifest.json").write_text(json.dumps(manifest))
    before = contents(out)
    ingest(file, out)
    assert contents(out) == before
    with pytest.raises(SettingsError, match="--dedup was false and is now true"):
        ingest(file, out, dedup=True)
