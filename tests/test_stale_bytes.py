"""Files that are swapped, rebuilt or damaged between two stages, or under a reader."""

import base64
import io
import json
import os
import pickle
import shutil
import tarfile
import time
from functools import partial
from pathlib import Path

import msgspec
import pytest
from PIL import Image
from tokenizers import Tokenizer

from mmprep import PackedDataset
from mmprep.encode.settings import EncodeSettings
from mmprep.encode.stage import EncodeStage, load_encoder
from mmprep.errors import RunError, SettingsError
from mmprep.format.manifest import read_any_manifest
from mmprep.ingest.readers import tars
from mmprep.inspect.jsonl import records
from mmprep.inspect.vocabulary import vocabulary_of
from mmprep.jobs.options import RunOptions
from mmprep.jobs.run import run_stage
from mmprep.jobs.status import output_status
from mmprep.media import source
from mmprep.pack import writer
from mmprep.pack.stage import PackStage
from tests.support.drawn import page, write_encoded
from tests.support.pipeline import chat, contents, ingest, pack, rejects, write_jsonl
from tests.support.tampering import faults, flip, manifest_of, named

ROWS = {"seq_len": 16, "layout": "rows", "shard_mb": 0.03, "engine": "in-process"}
"""Packs and shards of one size, so that no offset gives a swap away."""


@pytest.fixture
def pages(tmp_path):
    return write_encoded(tmp_path / "pages", [page(9)] * 8)


def ids(dataset):
    return [one.record.meta.documents[0].id for one in dataset]


def as_first_released(shards):
    with manifest_of(shards) as manifest:
        manifest["indexes"] = [f for f in manifest["indexes"] if not f["name"].endswith(".crc")]
    for path in shards.glob("*.crc"):
        path.unlink()


@pytest.mark.parametrize("older", [False, True])
@pytest.mark.parametrize("begun", [False, True])
def test_shards_repacked_under_a_dataset_are_refused_and_not_cached(older, begun, pages, tmp_path):
    pack(pages, out := tmp_path / "out", **ROWS)
    if older:
        as_first_released(out)
    expected, dataset = ids(PackedDataset(out)), PackedDataset(out, cache=tmp_path / "cache")
    if begun:
        dataset[0]
    pack(pages, out, seed=1, overwrite=True, **ROWS)
    with pytest.raises(RunError, match="out was replaced while it was being read"):
        ids(dataset)
    pack(pages, out, overwrite=True, **ROWS)
    assert ids(dataset) == expected


@pytest.mark.parametrize(
    ("older", "other"),
    [
        (False, "out/shard-000001.tar"),
        (True, "out/shard-000001.tar"),
        (False, "b/shard-000000.tar"),
    ],
)
def test_a_shard_copied_over_another_is_refused(older, other, pages, tmp_path):
    pack(pages, out := tmp_path / "out", **ROWS)
    pack(pages, tmp_path / "b", seed=1, **ROWS)
    if older:
        as_first_released(out)
    shutil.copy(tmp_path / other, out / "shard-000000.tar")
    for media in (True, False):
        with pytest.raises(RunError, match=r"shard-000000\.tar was replaced: its pack 0+\d is"):
            ids(PackedDataset(out, media=media))


def test_another_pack_in_the_cache_is_fetched_again(pages, tmp_path):
    pack(pages, tmp_path / "out", **ROWS)
    expected = ids(dataset := PackedDataset(tmp_path / "out", cache=tmp_path / "cache"))
    shutil.copy(*sorted((tmp_path / "cache").glob("*.pack"))[:2])
    assert ids(dataset) == expected


@pytest.fixture(scope="module")
def model(standin):
    """Settings of `encode`, and the encoder that they load."""
    settings = EncodeSettings(model=standin("qwen2_5_vl").path)
    return settings, load_encoder(settings)


def encode(samples, output, model, **options):
    options = RunOptions(engine="in-process", **options)
    return run_stage(EncodeStage(str(samples), *model), str(output), options, keep_current=True)


def questions(folder, word, **options):
    """Two files of two records, and so two tables and two encoded parts."""
    records = [[chat(f"{word} {n}{i}?", "Yes.") for i in range(2)] for n in "ab"]
    files = [write_jsonl(folder / f"{n}.jsonl", some) for n, some in enumerate(records)]
    ingest(files, folder / "samples", **options)
    return folder / "samples"


def before_last_part(monkeypatch, stage, action):
    original, calls = stage.run, []

    def run(self, part, out):
        calls.append(part)
        if len(calls) == 2:
            action()
        original(self, part, out)

    monkeypatch.setattr(stage, "run", run)


def test_encode_stops_if_its_samples_are_replaced_and_keeps_no_mixed_part(
    model, tmp_path, monkeypatch
):
    encode(samples := questions(tmp_path, "old"), tmp_path / "whole", model)
    before_last_part(monkeypatch, EncodeStage, lambda: questions(tmp_path, "new", overwrite=True))
    with pytest.raises(RunError, match="samples was replaced while it was being read"):
        encode(samples, tmp_path / "out", model)
    encode(questions(tmp_path, "old", overwrite=True), tmp_path / "out", model)
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_pack_stops_if_an_input_is_replaced(pages, tmp_path, monkeypatch):
    before_last_part(monkeypatch, PackStage, lambda: write_encoded(pages, [page(10)] * 8))
    with pytest.raises(RunError, match="pages was replaced while it was being read"):
        pack(pages, tmp_path / "out", **ROWS)


def test_a_table_or_a_part_copied_over_another_is_refused(model, tmp_path):
    encode(samples := questions(tmp_path, "old"), encoded := tmp_path / "encoded", model)
    shutil.copy(encoded / "part-000001.bin", encoded / "part-000000.bin")
    with pytest.raises(RunError, match=r"part-000000\.bin was replaced"):
        pack(encoded, tmp_path / "shards", seq_len=256)
    shutil.copy(samples / "samples-000001.parquet", samples / "samples-000000.parquet")
    with manifest_of(samples) as manifest:  # As if their sizes were equal.
        manifest["parts"][0]["size"] = manifest["parts"][1]["size"]
    with pytest.raises(RunError, match=r"samples-000000\.parquet is damaged or was replaced"):
        encode(samples, tmp_path / "out", model)


@pytest.mark.parametrize("fetched", [False, True])
def test_a_changed_pixel_stops_pack_and_names_the_encoded_part(fetched, tmp_path, monkeypatch):
    encoded = write_encoded(tmp_path / "encoded", [page(("photo", 3), 2)])
    with tarfile.open(part := encoded / "part-000000.tar") as tar:
        pixels = tar.getmembers()[-1]
    flip(part, pixels.offset_data + pixels.size - 1)
    if fetched:  # As from object storage.
        monkeypatch.setattr(writer, "fetched_together", lambda some: [m.fetched() for m in some])
    with pytest.raises(RunError, match=r"encoded/part-000000\.tar is damaged: a media tensor"):
        pack(encoded, tmp_path / "out", **ROWS)


@pytest.mark.parametrize("stage", ["samples", "encoded", "shards"])
@pytest.mark.parametrize("damage", ["more", "fewer", "no part", "column"])
def test_a_damaged_count_or_column_is_named(stage, damage, model, tmp_path):
    encode(questions(tmp_path, "old"), tmp_path / "encoded", model)
    pack(tmp_path / "encoded", tmp_path / "shards", seq_len=64, layout="rows", shard_mb=0.02)
    folder = tmp_path / stage
    with manifest_of(folder) as manifest:
        manifest["parts"][0]["count"] += {"more": 1, "fewer": -1}.get(damage, 0)
        if damage == "no part":
            del manifest["parts"][0]
        if damage == "column" and stage == "shards":
            del manifest["indexes"][0]
    for table in folder.glob("*.parquet") if damage == "column" else ():
        data = table.read_bytes().replace(b"images", b"imagez").replace(b"record", b"recorz")
        table.write_bytes(data.replace(b"offset", b"offsez"))
    next_stage = {
        "samples": lambda: encode(folder, tmp_path / "out", model),
        "encoded": lambda: pack(folder, tmp_path / "out", seq_len=64),
        "shards": lambda: ids(PackedDataset(folder)),
    }
    for read in (
        next_stage[stage],
        lambda: list(records(str(folder), read_any_manifest(str(folder)))),
    ):
        with pytest.raises(RunError, match=rf"{stage}/\S+ (is damaged|has 2 rows, but)"):
            read()


def picture(colour, size=(40, 40)):
    """Uncompressed, so that all of one size are equally long."""
    Image.new("RGB", size, colour).save(file := io.BytesIO(), "BMP")
    return file.getvalue()


def write_tar(path, members):
    with tarfile.open(path, "w") as tar:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return path


def captioned(path, colours, size=(40, 40)):
    members = {}
    for colour in colours:
        members |= {f"{colour}.bmp": picture(colour, size), f"{colour}.txt": colour.encode()}
    return write_tar(path, members)


@pytest.mark.parametrize("size", [(40, 40), (300, 300)])
def test_members_swapped_in_a_rebuilt_tar_are_rejected_and_fail_verify(size, model, tmp_path):
    tar = captioned(tmp_path / "a.tar", ["red", "blue", "green"], size)
    ingest(tar, samples := tmp_path / "samples")
    ingest(write_jsonl(tmp_path / "b.jsonl", printed(samples)), copy := tmp_path / "copy")
    assert named(faults(samples), "is whole")
    captioned(tar, ["blue", "red", "green"], size)
    for folder in (samples, copy):
        assert encode(folder, folder / "out", model).counts.kept == 1
        found = [(r["id"], "archive has changed" in r["message"]) for r in rejects(folder / "out")]
        assert found == [("red", True), ("blue", True)]
    assert named(faults(samples), "a.tar:1 shows", "has changed since ingest")


def printed(folder):
    return msgspec.to_builtins(list(records(str(folder), read_any_manifest(str(folder)))))


def test_older_samples_are_held_to_the_digest_of_their_tar(model, tmp_path, monkeypatch):
    monkeypatch.setattr(tars, "range_checksum", lambda *_: None)
    ingest(captioned(tmp_path / "a.tar", ["red", "blue"]), tmp_path / "s", engine="in-process")
    assert encode(tmp_path / "s", tmp_path / "before", model).counts.kept == 2
    captioned(tmp_path / "a.tar", ["blue", "red"])
    with pytest.raises(RunError, match="archive has changed"):
        encode(tmp_path / "s", tmp_path / "after", model)


def test_a_byte_range_that_a_record_names_is_checked_too(model, tmp_path):
    (blob := tmp_path / "blob").write_bytes(red := picture("red"))
    record = chat([("image", blob), "Colour?"], "Red.")
    record["messages"][0]["content"][0] |= {"offset": 0, "size": len(red)}
    ingest(write_jsonl(tmp_path / "a.jsonl", [record]), tmp_path / "samples")
    blob.write_bytes(picture("blue"))
    with pytest.raises(RunError, match="archive has changed"):
        encode(tmp_path / "samples", tmp_path / "out", model)


@pytest.mark.parametrize("most_held", [1 << 20, 0])
def test_a_changed_byte_of_moved_media_stops_encode(most_held, model, tmp_path, monkeypatch):
    monkeypatch.setattr(source, "_MOST_HELD", most_held)
    url = "data:image/bmp;base64," + base64.b64encode(picture("red")).decode()
    record = chat([("image", url), "Colour?"], "Red.")
    ingest(write_jsonl(tmp_path / "a.jsonl", [record]), samples := tmp_path / "samples")
    assert encode(samples, tmp_path / "before", model).counts.kept == 1
    flip(samples / "media-000000.bin", 1000)
    with pytest.raises(RunError, match=r"media-000000\.bin is damaged: its media at byte 0"):
        encode(samples, tmp_path / "after", model)


def large_tar(path, caption):
    filler = bytes(3 << 20)
    members = {"a.bmp": filler, "a.txt": caption, "b.bmp": filler, "b.txt": b"Other."}
    return write_tar(path, members)


def large_pickle(path, caption):
    filler = [{"text": letter * (3 << 20)} for letter in "ab"]
    path.write_bytes(pickle.dumps([filler[0], {"text": caption.decode()}, filler[1]]))
    return path


@pytest.mark.parametrize(
    ("write", "older"), [(large_tar, False), (large_tar, True), (large_pickle, False)]
)
def test_an_edit_in_the_middle_of_a_large_file_makes_its_samples_stale(write, older, tmp_path):
    path, out = write(tmp_path / "data", b"A cat."), tmp_path / "out"
    again = partial(ingest, path, out, allow_pickle=True, engine="in-process")
    before = again().digest()
    if older:
        with manifest_of(out) as manifest:
            del manifest["versions"]
    assert again().digest() == before
    later = time.time() + 5
    os.utime(write(path, b"A dog."), (later, later))
    with pytest.raises(SettingsError, match="data was modified since"):
        again()
    assert again(overwrite=True).digest() != before
    write(path, b"A cat.")
    assert again(overwrite=True).digest() == before, "so that encode stays current"


@pytest.mark.parametrize("reason", ["missing_media", "bad_media"])
def test_a_recipe_encodes_again_once_rejected_media_is_mended(reason, model, tmp_path):
    (path := tmp_path / "a.bmp").write_bytes(b"No picture.")
    both = [chat([("image", path), "Colour?"], "Red."), chat("2+2?", "4")]
    ingest(write_jsonl(tmp_path / "a.jsonl", both), samples := tmp_path / "samples")
    if reason == "missing_media":
        path.unlink()
    out = tmp_path / "out"
    assert encode(samples, out, model).reasons == {reason: 1}
    retry = {"retry_rejects": True, "overwrite": True}
    status = output_status(EncodeStage(str(samples), *model), str(out), RunOptions(**retry))
    assert status.action == "keep", "nothing is mended yet"
    path.write_bytes(picture("red"))
    assert encode(samples, out, model, overwrite=True).counts.kept == 2


def test_another_vocabulary_of_the_same_size_is_refused(shards, standin, tmp_path):
    own, dataset = standin("qwen2_5_vl"), PackedDataset(shards)
    definition = json.loads(Path(own.path, "tokenizer.json").read_text())
    ids = definition["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    assert not vocabulary_of(dataset.manifest, None).problem
    assert "has other tokens for the ids" in vocabulary_of(dataset.manifest, str(tmp_path)).problem

    dataset.check(own.model, own.processor)
    other = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    with pytest.raises(SettingsError, match="this tokenizer has other tokens for the ids"):
        dataset.check(own.model, other)
    with pytest.raises(SettingsError, match="a tokenizer or a processor, not str"):
        dataset.check(own.model, own.path)
