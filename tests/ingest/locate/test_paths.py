import re
import shlex
import threading

import pytest

from mmprep.errors import RunError, SettingsError
from mmprep.format.samples import read_samples
from mmprep.ingest.locate import paths, resolver
from tests.support.pipeline import chat, command, contents, ingest, rejects, write_jsonl
from tests.support.samples import ingested


@pytest.fixture
def locate(tmp_path, monkeypatch):
    """Where ingest finds a path, from the test's folder; or the reject."""
    for name in ("set/a.jpg", "set/sub/b.jpg", "pictures/c.jpg", "more/a.jpg", "set/e\u0301.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path)

    def run(path, **settings):
        path = path.replace("$HERE", str(tmp_path))
        write_jsonl("set/a.jsonl", [chat("q", "a"), chat([("image", path)], "a")])
        if ingest("set/a.jsonl", "out", overwrite=True, **settings).counts.rejected:
            return rejects("out")[0]
        (sample,) = read_samples("out/samples-000000.parquet", [1])
        return next(sample.media()).path.removeprefix(f"{tmp_path}/")

    return run


@pytest.mark.parametrize(
    ("path", "settings", "found"),
    [
        ("a.jpg", {}, "set/a.jpg"),
        ("a.jpg", {"media_root": ["more"]}, "more/a.jpg"),
        ("c.jpg", {"media_root": ["more", "pictures"]}, "pictures/c.jpg"),
        ("/old/c.jpg", {"redirect": ["/old=pictures"]}, "pictures/c.jpg"),
        ("train/b.jpg", {"redirect": ["train/=sub/"]}, "set/sub/b.jpg"),
        ("/old/x/a.jpg", {"redirect": ["/old=pictures", "/old/x="]}, "set/a.jpg"),
        ("s3://bucket/c.jpg", {"redirect": ["s3://bucket=pictures"]}, "pictures/c.jpg"),
        ("absent.jpg", {"check_media": False}, "set/absent.jpg"),
        ("sub\\b.jpg", {}, "set/sub/b.jpg"),
        ("D:\\old\\c.jpg", {"redirect": ["D:\\old=pictures"]}, "pictures/c.jpg"),
        ("file:///D:/old/c.jpg", {"redirect": ["D:\\old=pictures"]}, "pictures/c.jpg"),
        ("file://$HERE/pictures/%63.jpg", {}, "pictures/c.jpg"),
        ("./train/b.jpg", {"redirect": ["train=sub"]}, "set/sub/b.jpg"),
        ("b.jpg", {"redirect": ["=sub"]}, "set/sub/b.jpg"),
        ("/old/x/b.jpg", {"by_name": True}, "set/sub/b.jpg"),
        ("\u00e9.jpg", {}, "set/e\u0301.jpg"),
    ],
)
def test_roots_and_redirects_find_the_file(path, settings, found, locate):
    assert locate(path, **settings) == found


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("absent.jpg", "missing_media"),
        ("sub", "missing_media"),
        ("x" * 5000, "missing_media"),
        ("a\0.jpg", "bad_record"),
        ("http://localhost/a.jpg", "remote_media"),
    ],
    ids=["absent", "folder", "long", "nul", "url"],
)
def test_a_path_that_names_no_file_is_a_reject(path, reason, locate):
    reject = locate(path)
    assert (reject["reason"], reject["record"]) == (reason, 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"media_root": ["nowhere"]}, "--media-root nowhere is not a folder"),
        ({"redirect": ["old"]}, "is not OLD=NEW"),
        ({"format": "mesages"}, "did you mean 'messages'"),
    ],
)
def test_bad_settings_are_refused(settings, message, locate):
    with pytest.raises(SettingsError, match=message):
        locate("a.jpg", **settings)


def test_a_base_name_that_occurs_twice_is_not_guessed(locate):
    assert "2 files are named a.jpg" in locate("x/a.jpg", by_name=True, media_root=".")["message"]


@pytest.mark.parametrize(("root", "inner"), [("webvid", "videos"), ("ActivityNet", "train_val")])
def test_known_roots_have_their_videos_in_a_sub_folder(root, inner, tmp_path):
    (tmp_path / root / inner / "frames").mkdir(parents=True)
    file = write_jsonl(tmp_path / "a.jsonl", [{"video": "frames", "text": "x"}])
    (sample,) = ingested(file, media_root=str(tmp_path / root))
    assert sample["messages"][0]["content"][0]["path"] == f"{tmp_path}/{root}/{inner}/frames"


def test_slow_storage_is_searched_by_threads_with_the_same_result(tmp_path, monkeypatch):
    for i in range(1, 100):
        (tmp_path / f"{i}.jpg").touch()
    file = write_jsonl(
        tmp_path / "a.jsonl", [{"image": f"{i}.jpg", "text": "x"} for i in range(101)]
    )
    threads, exists = set(), paths.MediaLocator._exists
    monkeypatch.setattr(
        paths.MediaLocator, "_exists", lambda *a: threads.add(threading.get_ident()) or exists(*a)
    )
    for seconds in (1e9, 0):
        monkeypatch.setattr(resolver, "_SLOW_SECONDS", seconds)
        assert ingest(file, tmp_path / f"out-{seconds}").counts.rejected == 2
        assert (len(threads) > 1) == (not seconds)
    assert contents(tmp_path / "out-0") == contents(tmp_path / f"out-{1e9}")


@pytest.mark.parametrize(
    ("written", "advised"),
    [
        ("coco/{}.jpg", "--media-root '{}/my data'"),
        ("/mnt/old/coco/{}.jpg", "--redirect '/mnt/old={}/my data'"),
        ("C:\\x\\{}.jpg", "--redirect 'C:/x={}/my data/coco'"),
        ("https://localhost/i/{}.jpg", "--redirect 'https://localhost/i={}/my data/coco'"),
    ],
)
def test_when_paths_miss_the_flag_that_is_advised_finds_them(written, advised, tmp_path):
    (tmp_path / "my data" / "coco").mkdir(parents=True)
    (tmp_path / "labels").mkdir()
    for i in range(20):
        (tmp_path / "my data" / "coco" / f"{i}.jpg").touch()
    records = [{"image": written.format(i), "text": "x"} for i in range(20)]
    file = write_jsonl(tmp_path / "labels" / "a.jsonl", records)
    with pytest.raises(RunError) as failure:
        ingest(file, tmp_path / "out")
    (flag,) = re.findall(r"  (--.*) would find 20 of the 20", str(failure.value))
    assert flag == advised.format(tmp_path)
    assert "20 kept" in command("ingest", file, "-o", tmp_path / "out", *shlex.split(flag)).stderr


def test_another_picture_of_the_same_name_is_not_advised(tmp_path):
    for name in ("images/1", "images/2"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "only here.png").touch()
    records = [{"text": "x"}, *({"image": f"{i}/only here.png", "text": "x"} for i in (2, 3, 4))]
    result = command("ingest", write_jsonl(tmp_path / "a.jsonl", records), "-o", tmp_path / "out")
    assert re.findall(r"  (--\S+ \S+) ", result.stderr) == [f"--media-root {tmp_path}/images"]


@pytest.mark.parametrize("by_name", [False, True])
def test_by_name_is_advised_only_if_it_is_not_set(by_name, tmp_path, monkeypatch):
    data = tmp_path / "far" / "from" / "other tests"
    for name in ("labels", "elsewhere"):
        (data / name).mkdir(parents=True)
    monkeypatch.chdir(data)
    (data / "elsewhere" / "0.png").touch()
    records = [{"image": f"old/{i}.png", "text": "x"} for i in range(5)]
    file = write_jsonl(data / "labels" / "a.jsonl", records)
    with pytest.raises(RunError) as failure:
        ingest(file, tmp_path / "out", by_name=by_name)
    assert ("--by-name looks" in str(failure.value)) != by_name
