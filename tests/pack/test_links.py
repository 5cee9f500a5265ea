"""`pack --media link`: shards of tokens, whose media stays in the encoded folders."""

import json
import shutil

import pytest
import torch

from mmprep import Collator, PackedDataset
from mmprep.errors import RunError
from mmprep.verify.command import verify
from tests.support.media import write_image
from tests.support.pipeline import ROOT, chat, command, encode, encoded, ingest, pack, write_jsonl
from tests.support.s3 import s3_server

PACKING = {"seq_len": 128, "align": 8, "shard_mb": 0.3, "validation": 0.25, "seed": 8}


def batches(folder, **options):
    dataset = PackedDataset(folder, **options)
    return list(map(Collator(dataset), dataset))


def assert_same(ours, theirs):
    assert len(ours) == len(theirs) > 0
    for one, other in zip(ours, theirs, strict=True):
        assert one.keys() == other.keys()
        for name, value in one.items():
            assert (
                torch.equal(value, other[name]) if torch.is_tensor(value) else value == other[name]
            )


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.tar"))


@pytest.fixture
def work(mixed, tmp_path):
    """A copy of the encoded folder, with linked shards beside it."""
    shutil.copytree(mixed, tmp_path / "work" / "encoded")
    pack(tmp_path / "work" / "encoded", tmp_path / "work" / "shards", media="link", **PACKING)
    return tmp_path / "work"


@pytest.mark.parametrize("options", [{}, {"subset": "validation"}, {"media": False}])
def test_linked_shards_give_the_batches_of_copied_ones(options, work, mixed_shards):
    assert_same(batches(work / "shards", **options), batches(mixed_shards, **options))


def test_they_hold_no_media_and_say_so_to_other_readers(work, mixed, mixed_shards):
    assert size(work / "shards") < 0.15 * size(mixed_shards)
    assert json.loads((work / "shards" / "manifest.json").read_text())["requires"] == [
        "linked-media"
    ]
    assert not list((work / "shards").rglob("wids-meta.json"))
    assert verify(
        str(work / "shards"), print, against_processor=3, inputs=[str(mixed.parent / "samples")]
    )
    command("inspect", work / "shards", "--html", work / "page.html")
    assert "data:image" in (work / "page.html").read_text()


def test_a_mixture_with_cuts_and_the_compact_store(mixed, standin, tmp_path):
    image = write_image(tmp_path / "a.jpg", 168, 168)
    records = [chat([("image", image), "What?"], "A.", [("image", image), "Now?"], "B.")] * 3
    compact = encoded(tmp_path, records, standin("qwen2_5_vl").path, store="compact")
    for media in ("copy", "link"):
        pack([mixed, compact], tmp_path / media, seq_len=80, overlong="exchanges", media=media)
    assert PackedDataset(tmp_path / "link").manifest.cuts.media_items
    assert_same(batches(tmp_path / "link"), batches(tmp_path / "copy"))


@pytest.mark.filterwarnings("ignore:.*preference pairs")
def test_folders_of_the_first_release_can_be_linked(tmp_path):
    folders = [ROOT / "tests" / "fixtures" / "format-1" / name for name in ("encoded", "compact")]
    for media in ("copy", "link"):
        pack(folders, tmp_path / media, seq_len=128, media=media)
    assert_same(batches(tmp_path / "link"), batches(tmp_path / "copy"))


def test_the_folders_move_together_or_the_shards_alone(work, mixed_shards, tmp_path):
    expected = batches(mixed_shards)
    shutil.copytree(work / "shards", tmp_path / "alone")
    assert_same(batches(tmp_path / "alone"), expected)
    work.rename(tmp_path / "moved")
    assert_same(batches(tmp_path / "moved" / "shards"), expected)
    with pytest.raises(RunError, match=r"link to the media of .*encoded, but"):
        PackedDataset(tmp_path / "alone")
    assert len(batches(tmp_path / "alone", media=False)) == len(expected)


def test_a_cache_keeps_the_media_with_the_pack(work, mixed_shards, tmp_path):
    batches(work / "shards", cache=tmp_path / "cache")
    cut = max((tmp_path / "cache").glob("*.pack"), key=lambda path: path.stat().st_size)
    cut.write_bytes(cut.read_bytes()[: 512 * 24])
    assert_same(batches(work / "shards", cache=tmp_path / "cache"), batches(mixed_shards))
    for segment in work.glob("encoded/media/*.tar"):
        segment.unlink()
    assert_same(batches(work / "shards", cache=tmp_path / "cache"), batches(mixed_shards))


@pytest.mark.parametrize("harm", ["is gone", "is damaged"])
def test_media_that_is_gone_or_damaged_is_named(harm, work):
    segment = max(work.glob("encoded/media/*.tar"), key=lambda path: path.stat().st_size)
    data = bytearray(segment.read_bytes())
    data[1000::1000] = bytes(byte ^ 1 for byte in data[1000::1000])
    segment.unlink() if harm == "is gone" else segment.write_bytes(data)
    with pytest.raises(RunError, match=rf"{segment.name} {harm}.* of sample '\d+' \(.*jsonl:\d+\)"):
        batches(work / "shards")
    faults = []
    with pytest.raises(RunError, match="fault"):
        verify(str(work / "shards"), faults.append)
    assert all(segment.name in fault.message for fault in faults)


def test_links_outlast_an_update_until_their_own_media_changes(standin, tmp_path):
    images = [write_image(tmp_path / f"{i}.png", 56, 56, seed=i) for i in range(8)]
    records = [
        chat([("image", path), "What?"], "That.", id=str(i)) for i, path in enumerate(images)
    ]

    def update(records):
        ingest(write_jsonl(tmp_path / "data.jsonl", records), tmp_path / "samples", overwrite=True)
        model = standin("qwen2_5_vl").path
        encode(tmp_path / "samples", tmp_path / "encoded", model=model, overwrite=True)
        return set(tmp_path.glob("encoded/media/*"))

    before = update(records)
    (tmp_path / "ids").write_text("".join(f"{i}\n" for i in range(2, 8)))
    settings = {"seq_len": 64, "media": "link", "exclude_ids": str(tmp_path / "ids")}
    pack(tmp_path / "encoded", tmp_path / "shards", **settings)
    dataset = PackedDataset(tmp_path / "shards")
    expected = list(map(Collator(dataset), dataset))
    assert update(records[:2]).isdisjoint(before)
    assert_same(list(map(Collator(dataset), dataset)), expected)

    write_image(images[1], 56, 56, seed=50)
    update(records[:2])
    with pytest.raises(RunError, match=r"image of sample '1' .* is no longer in .*encoded"):
        batches(tmp_path / "shards")


@pytest.mark.long
def test_on_object_storage_with_an_update(standin, tmp_path):
    images = [write_image(tmp_path / f"{i}.png", 56, 56, seed=i) for i in range(6)]
    records = [chat([("image", f"{i % 6}.png"), f"Question {i}?"], "That.") for i in range(8)]
    model = standin("qwen2_5_vl").path

    def run(root, media):
        ingest(f"{root}/data.jsonl", f"{root}/samples", overwrite=True)
        encode(f"{root}/samples", f"{root}/encoded", model=model, overwrite=True)
        pack(f"{root}/encoded", f"{root}/shards", seq_len=128, media=media, overwrite=True)

    with s3_server() as s3:
        for kept in (records, records[:3]):
            write_image(images[0], 56, 56, seed=len(kept))
            for path in (*images, write_jsonl(tmp_path / "data.jsonl", kept)):
                s3.files.put_file(str(path), f"bucket/work/{str(path).rpartition('/')[2]}")
            s3.requests.clear()
            run("s3://bucket/work", "link")
        assert [r for r in s3.requests if r.startswith("GET") and ".png" in r and "?" not in r] == [
            "GET /bucket/work/0.png"
        ]
        assert not s3.files.find("bucket/work/encoded/.mmprep")
        run(tmp_path, "copy")
        assert_same(batches("s3://bucket/work/shards"), batches(tmp_path / "shards"))
