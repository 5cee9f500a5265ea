"""Annotations, media, every output and the loader, on object storage."""

import json
import os
import tarfile
from concurrent.futures import wait

import pytest
import torch
from torch.utils.data import DataLoader

from mmprep import Collator, PackedDataset
from mmprep.errors import RunError
from mmprep.jobs.folder import OutputFolder
from mmprep.stream.fetch import PackCache
from tests.support.media import write_image, write_video
from tests.support.pipeline import chat, command, encode, ingest, pack, rejects, write_jsonl
from tests.support.s3 import s3_server

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server():
    with s3_server() as relay:
        yield relay


@pytest.fixture
def s3(server):
    server.drops = lambda _: False
    server.requests.clear()
    return server


@pytest.fixture(scope="module")
def local(server, standin, tmp_path_factory):
    """A data set and its shards on disk, and a copy of the data set in s3://bucket/set."""
    root = tmp_path_factory.mktemp("local")
    (root / "set" / "frames").mkdir(parents=True)
    for i in range(4):
        write_image(root / "set" / "frames" / f"{i}.png", seed=i)
    write_video(root / "set" / "v.mp4")
    records = [chat([("image", f"./frames/{i}.png")], "word " * (i + 1), id=i) for i in range(4)]
    records += [chat([("video", name)], "a", id=name) for name in ("v.mp4", "frames", "absent.mp4")]
    write_jsonl(root / "set" / "a.jsonl", records)
    (root / "k.json").write_text(json.dumps(chat("q", "a")))
    with tarfile.open(root / "set" / "b.tar", "w") as tar:
        tar.add(root / "set" / "frames" / "1.png", "k.png")
        tar.add(root / "k.json", "k.json")
    server.files.put(str(root / "set"), "bucket/set", recursive=True)
    stages(root / "set", root, standin)
    return root


def stages(data, out, standin):
    counts = ingest(data, f"{out}/samples").counts
    encode(f"{out}/samples", f"{out}/encoded", model=standin("qwen2_5_vl").path)
    pack(f"{out}/encoded", f"{out}/shards", seq_len=2048, documents_per_pack=2, shard_mb=0.5)
    assert (counts.kept, counts.rejected) == (7, 1)


def assert_same_batches(folder, reference, workers=0):
    ours, theirs = PackedDataset(folder), PackedDataset(reference)
    loaded = list(DataLoader(ours, batch_size=None, num_workers=workers))
    assert len(loaded) == len(theirs) > 2
    for row, other in zip(loaded, theirs, strict=True):
        torch.testing.assert_close(Collator(ours)(row), Collator(theirs)(other), atol=0, rtol=0)


@pytest.mark.long
def test_all_stages_and_the_loader_when_connections_drop(s3, local, standin):
    dropped = []

    def drops(line):
        """Now and then, but never the same request twice."""
        doomed = len(s3.requests) % 9 == 0 and line not in dropped
        dropped.extend([line] * doomed)
        return doomed

    s3.drops = drops
    stages("s3://bucket/set", "s3://bucket/out", standin)
    assert {line.split()[0] for line in dropped} >= {"GET", "PUT", "HEAD"}
    assert not [name for name in s3.files.find("bucket/out") if ".mmprep" in name]
    s3.drops = lambda _: False
    assert_same_batches("s3://bucket/out/shards", local / "shards", workers=2)
    assert "7 read, 7 kept" in command("inspect", "s3://bucket/out/shards").stdout

    s3.requests.clear()
    stages("s3://bucket/set", "s3://bucket/out", standin)
    assert not [line for line in s3.requests if line.startswith(("PUT", "DELETE"))]


def test_the_loader_reads_each_pack_once_by_range_ahead_and_through_a_cache(s3, local, tmp_path):
    s3.files.put(str(local / "shards"), "bucket/shards", recursive=True)
    reference = [pack.buffer for pack in PackedDataset(local / "shards")]

    def reads():
        return sum(line.startswith("GET") and line.endswith(".tar") for line in s3.requests)

    dataset = PackedDataset("s3://bucket/shards", read_ahead=2, cache=tmp_path)
    assert not [line for line in s3.requests if line.startswith("HEAD") and "shard-" in line]
    dataset[0]
    wait(dataset._fetcher._ahead.values())
    assert reads() == 3
    assert all(map(torch.equal, (pack.buffer for pack in dataset), reference))
    assert reads() == len(reference) > 3
    damaged = next(tmp_path.glob("*.pack"))
    damaged.write_bytes(bytes(damaged.stat().st_size))
    again = PackedDataset("s3://bucket/shards", cache=tmp_path)
    loaded = [pack for packs in DataLoader(again, 2, collate_fn=list) for pack in packs]
    assert all(map(torch.equal, (pack.buffer for pack in loaded), reference))
    assert reads() == len(reference) + 1


def test_a_cache_stays_within_its_bound_and_keeps_what_was_used_last(tmp_path):
    (tmp_path / "mine.pack").write_bytes(bytes(5000))
    cache = PackCache(str(tmp_path), 1000)
    for number in range(20):
        cache.write(str(number), memoryview(bytes([number]) * 200))
        os.utime(tmp_path / f"mmprep-{number}.pack", (number, number))
        assert cache.read("0").tolist() == [0] * 200
        assert sum(path.stat().st_size for path in tmp_path.glob("mmprep-*.pack")) <= 1000
    assert (len(cache.read("19")), (tmp_path / "mine.pack").exists()) == (200, True)


def test_an_outage_fails_the_run_and_rejects_nothing(s3, local, standin, tmp_path):
    ingest(local / "set" / "a.jsonl", tmp_path / "samples", media_root="s3://bucket/set")
    s3.drops = lambda line: line == "GET /bucket/set/v.mp4"
    settings = {"model": standin("qwen2_5_vl").path}
    with pytest.raises(RunError, match=r"access to s3://bucket/set/v\.mp4 failed 3 times"):
        encode(tmp_path / "samples", "s3://bucket/outage", **settings)
    s3.drops = lambda _: False
    assert encode(tmp_path / "samples", "s3://bucket/outage", **settings).counts.kept == 6


def test_a_url_that_only_the_annotations_name_needs_permission(s3, local, standin, tmp_path):
    records = [chat("q", "a"), chat([("image", "s3://bucket/set/frames/0.png")], "a")]
    file = write_jsonl(tmp_path / "a.jsonl", records)
    model = standin("qwen2_5_vl").path
    ingest(file, tmp_path / "checked")
    ingest(file, tmp_path / "unchecked", check_media=False)
    encode(tmp_path / "unchecked", tmp_path / "encoded", model=model)
    reasons = [rejects(tmp_path / name)[0]["reason"] for name in ("checked", "encoded")]
    assert (reasons, s3.requests) == (["remote_media"] * 2, [])
    ingest(file, tmp_path / "allowed", allow_remote=True)
    assert encode(tmp_path / "allowed", tmp_path / "read", model=model).counts.kept == 2


def test_a_folder_in_use_is_refused_and_overwriting_spares_other_files(s3, local):
    s3.files.pipe("bucket/busy/notes.txt", b"mine")
    with OutputFolder("s3://bucket/busy").locked(), pytest.raises(RunError, match="another run"):
        ingest("s3://bucket/set/*.jsonl", "s3://bucket/busy")
    ingest("s3://bucket/set", "s3://bucket/busy")
    ingest("s3://bucket/set/b.tar", "s3://bucket/busy/", overwrite=True)
    names = [name.rpartition("/")[2] for name in s3.files.find("bucket/busy")]
    assert names == ["manifest.json", "notes.txt", "rejects.jsonl", "samples-000000.parquet"]
