"""Media inside zip archives."""

import json
import struct
import zipfile

import fsspec
import numpy as np
import pyarrow as pa
import pytest

from mmprep import storage
from mmprep.errors import BadSample, RunError, SettingsError
from mmprep.ingest.readers import arrow
from mmprep.jobs.progress import Progress
from mmprep.storage import zips
from mmprep.verify.command import verify
from tests.support.hub import NAME, serving
from tests.support.media import write_image, write_video
from tests.support.pipeline import contents, encode, ingest, pack, read_stored, rejects, write_jsonl
from tests.support.samples import llava, printed

DATA = bytes(range(256)) * 40
METHODS = [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]


def write_zip(path, files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as file:
        for name, data in files.items():
            file.writestr(name, data)
    return path


def patch(path, mark, offset, data):
    """Overwrite bytes that lie `offset` after the first `mark`."""
    whole = bytearray(path.read_bytes())
    start = whole.index(mark) + offset
    whole[start : start + len(data)] = data
    path.write_bytes(whole)


def captions(folder, *images):
    return write_jsonl(folder / "a.jsonl", [{"image": image, "text": "x"} for image in images])


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_a_member_reads_like_a_file(method, large, tmp_path, monkeypatch):
    if large:
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
        monkeypatch.setattr(zips, "_IN_MEMORY", 100)
    path = write_zip(tmp_path / "a.ZIP", {"first": DATA, "./b\\é.jpg": DATA[::-1]}, method)
    assert (b"PK\6\6" in path.read_bytes()) == large
    with storage.open_media(f"{path}/b/é.jpg") as file:
        assert (file.read(), file.seek(5), file.read(2)) == (DATA[::-1], 5, DATA[::-1][5:7])
    with storage.open_media(f"{path}/b/../first", 300, 4) as file:
        assert file.read() == DATA[300:304]
    write_zip(path, {"first": b"new"}, zipfile.ZIP_STORED)
    assert storage.open_media(f"{path}/first").read() == b"new"


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("offset", [0, 60])
@pytest.mark.parametrize("in_memory", [100, 1 << 20])
def test_damage_spoils_only_its_member(method, offset, in_memory, tmp_path, monkeypatch):
    monkeypatch.setattr(zips, "_IN_MEMORY", in_memory)
    path = write_zip(tmp_path / "a.zip", {"a": DATA, "b": DATA}, method)
    patch(path, b"PK\3\4", offset, b"spoilt")
    with pytest.raises(BadSample, match=r"a\.zip/a is damaged"):
        storage.open_media(f"{path}/a")
    assert storage.open_media(f"{path}/b").read() == DATA


def test_going_to_and_fro_among_archives_does_not_read_their_lists_each_time(tmp_path, monkeypatch):
    loads, load = [], zips._ZipArchive
    monkeypatch.setattr(zips, "_MOST_MEMBERS", 1)
    monkeypatch.setattr(zips, "_ZipArchive", lambda *a: loads.append(a) or load(*a))
    paths = [write_zip(tmp_path / f"{i}.zip", {"a": DATA[:i], "b": ""}) for i in range(3)]
    assert [storage.file_size(f"{path}/a") for path in paths * 50] == [0, 1, 2] * 50
    assert len(paths) < len(loads) <= 5 * len(paths)


def test_what_cannot_be_unpacked_is_rejected_at_once(tmp_path):
    changes = {"secret": (8, b"\1"), "odd": (10, b"\x09"), "bomb": (24, struct.pack("<I", 1 << 31))}
    for name, (offset, data) in changes.items():
        patch(write_zip(tmp_path / f"{name}.zip", {"a.jpg": DATA}), b"PK\1\2", offset, data)
    (tmp_path / "cut.zip").write_bytes((tmp_path / "odd.zip").read_bytes()[:-30])
    (tmp_path / "real.zip").mkdir()
    (tmp_path / "real.zip" / "a.jpg").touch()
    names = [f"{name}.zip/a.jpg" for name in ("secret", "odd", "cut", "real")]
    manifest = ingest(captions(tmp_path, *names, "odd.zip/b.jpg"), tmp_path / "out")
    assert manifest.counts.kept == 1
    causes = ["encrypted", "method 9", "cannot be read as a zip", "no file at"]
    for cause, reject in zip(causes, rejects(tmp_path / "out"), strict=True):
        assert cause in reject["message"]
    with pytest.raises(BadSample, match="cut short"):
        storage.open_media(f"{tmp_path}/bomb.zip/a.jpg")
    with pytest.raises(SettingsError, match="cannot be read as a zip"):
        ingest(tmp_path / "a.jsonl", tmp_path / "other", media_root=str(tmp_path / "cut.zip"))


def test_coco_is_read_as_it_is_published(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images = [{"id": i, "file_name": f"{i}.jpg"} for i in range(2)]
    coco = {"images": images, "annotations": [{"image_id": i, "caption": "x"} for i in range(2)]}
    write_zip(tmp_path / "notes.zip", {"annotations/captions.json": json.dumps(coco)})
    path = write_zip(tmp_path / "val.zip", {f"val/{i}.jpg": DATA for i in range(2)})
    file = tmp_path / "notes.zip/annotations/captions.json"
    with pytest.raises(RunError, match=f"--media-root {path}/val would find 2 of the 2"):
        ingest(file, tmp_path / "out")
    for settings in ({"media_root": f"{path}/val"}, {"media_root": str(path), "by_name": True}):
        ingest(file, tmp_path / "out", overwrite=True, **settings)
        found = [
            sample["messages"][0]["content"][0]["path"] for sample in printed(tmp_path / "out")
        ]
        assert found == [f"{path}/val/{i}.jpg" for i in range(2)]


def test_an_archive_of_a_hub_dataset_is_fetched_at_its_commit(tmp_path, monkeypatch):
    data = write_zip(tmp_path / "a.zip", {"in/a.jpg": DATA}).read_bytes()
    with serving(tmp_path, monkeypatch) as hub:
        commit = hub.push(
            {"a.jsonl": '{"image": "a.jpg", "text": "x"}', "a.zip": data, "b.zip": ""}
        )
        ingest(NAME, tmp_path / "out", media_root=f"{NAME}/a.zip/in")
    assert hub.fetched == {"a.jsonl", "a.zip"}
    path = printed(tmp_path / "out")[0]["messages"][0]["content"][0]["path"]
    assert path.endswith(f"{commit}/a.zip/in/a.jpg")


def test_archives_and_arrow_files_are_read_by_url(tmp_path, monkeypatch):
    monkeypatch.setattr(arrow, "CHUNK_ROWS", 3)
    root, system = f"memory://{tmp_path.name}", fsspec.filesystem("memory")
    files = {f"{i}.jpg": DATA[i:] for i in range(8)}
    system.pipe(f"{root}/a.zip", write_zip(tmp_path / "a.zip", files).read_bytes())
    table, sink = pa.table({"image": list(files), "text": list(files)}), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as file:
        file.write_table(table, 2)
    system.pipe(f"{root}/a.arrow", sink.getvalue().to_pybytes())
    ingest(f"{root}/a.arrow", tmp_path / "out", media_root=f"{root}/a.zip")
    paths = [sample["messages"][0]["content"][0]["path"] for sample in printed(tmp_path / "out")]
    assert [storage.open_media(path).read() for path in paths] == list(files.values())


def test_shards_equal_those_of_the_unpacked_files(tmp_path, standin):
    (loose := tmp_path / "loose" / "frames").mkdir(parents=True)
    for name in ("../a.jpg", "1.png", "2.png"):
        write_image(loose / name, 120, 90, seed=len(name))
    write_video(loose / "../v.mp4", frames=8)
    write_zip(tmp_path / "media.zip", contents(loose.parent))
    media = [{"image": "a.jpg"}, {"video": "v.mp4"}, {"video": "frames"}]
    file = write_jsonl(tmp_path / "a.jsonl", [llava("q", "a", **fields) for fields in media])
    model, shards = standin("qwen2_5_vl").path, []
    for root in ("loose", "media.zip"):
        out = tmp_path / f"out-{root}"
        ingest(file, out / "samples", media_root=str(tmp_path / root), strict=True)
        encode(out / "samples", out / "encoded", model=model, store="compact", strict=True)
        pack(out / "encoded", out / "shards", seq_len=2048, strict=True)
        shards.append(read_stored(out / "shards")[0])
    arrays = [name for name in shards[0] if name.endswith(".npy")]
    assert all(np.array_equal(shards[0][name], shards[1][name]) for name in arrays)
    assert any("original" in name for name in arrays)
    for stage, compared in (("samples", 0), ("shards", 3)):
        verify(str(out / stage), pytest.fail, compared, (), None, Progress())
