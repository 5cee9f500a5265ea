"""Where a URL's host chooses the file system, as in HDFS, it is kept."""

import pyarrow.fs
import pytest
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem

from mmprep import storage
from mmprep.errors import SettingsError
from mmprep.storage import remote
from tests.support.pipeline import ingest, write_jsonl
from tests.support.samples import printed


class Rooted(pyarrow.fs.FSSpecHandler):
    """Lists full paths, as HDFS does."""

    def get_file_info_selector(self, selector):
        found = super().get_file_info_selector(selector)
        return self.get_file_info(["/" + entry.path.lstrip("/") for entry in found])


@pytest.fixture(autouse=True)
def clusters(tmp_path, monkeypatch):
    """fsspec's own HDFS class, whose client is replaced by a folder for each host and port."""

    def client(host, port, **_):
        if not (folder := tmp_path / f"{host}-{port}").exists():
            raise OSError("HDFS connection failed")
        return pyarrow.fs.PyFileSystem(Rooted(DirFileSystem(str(folder), LocalFileSystem())))

    monkeypatch.setattr(pyarrow.fs, "HadoopFileSystem", client)
    for name in ("one-8020", "two-8020", "default-0"):
        (tmp_path / name / "set").mkdir(parents=True)
        (tmp_path / name / "set" / "a.jpg").write_text(name)
        write_jsonl(tmp_path / name / "set" / "a.jsonl", [{"image": "a.jpg", "text": name}])
    yield
    remote._system.cache_clear()
    remote._connected.cache_clear()


def test_each_url_is_read_from_its_own_host(tmp_path):
    ingest(["hdfs://one:8020/set/a.jsonl", "hdfs://two:8020/set"], tmp_path / "out")
    found = [sample["messages"][0]["content"] for sample in printed(tmp_path / "out")]
    assert [(image["path"], text["text"]) for image, text in found] == [
        ("hdfs://one:8020/set/a.jpg", "one-8020"),
        ("hdfs://two:8020/set/a.jpg", "two-8020"),
    ]
    assert storage.read("hdfs:///set/a.jpg") == b"default-0"


def test_listing_and_removing_stay_on_that_host(tmp_path):
    assert storage.glob("hdfs://two:8020/set/*.jpg") == ["hdfs://two:8020/set/a.jpg"]
    storage.remove_tree("hdfs://two:8020/set")
    left = sorted(path.parts[-3] for path in tmp_path.rglob("a.jpg"))
    assert left == ["default-0", "one-8020"]


def test_a_host_that_cannot_be_used_is_named_without_its_password():
    with pytest.raises(SettingsError, match=r"^hdfs://three:1 cannot be used .*connection failed"):
        storage.read("hdfs://ann:secret@three:1/a")
