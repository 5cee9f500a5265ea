"""Real outputs are damaged in each way, and the fault must be named where it lies."""

import base64
import json
import random
import shutil
import tarfile

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.checkpoints import byte_tokenizer
from tests.support.drawn import page, random_pages, write_encoded
from tests.support.media import write_image, write_video
from tests.support.pipeline import chat, command, encoded, ingest, pack, write_jsonl
from tests.support.samples import printed
from tests.support.tampering import (
    faults,
    flip,
    manifest_of,
    named,
    read_records,
    relist,
    rewritten,
)

SHARD, HELD_OUT, PART = "shard-000000.tar", "validation/shard-000000.tar", "part-000000.bin"


def is_whole(folder):
    found = faults(folder)
    assert found[0].startswith(f"{folder} is whole"), found
    return True


@pytest.fixture(scope="module")
def original(mixed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    pack(mixed, folder, seq_len=256, align=8, validation=0.25, media_per_pack=9)
    return folder


@pytest.fixture
def copy(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def test_the_outputs_of_all_stages_are_whole_here_and_behind_a_url(mixed, original):
    assert all(map(is_whole, [mixed.parent / "samples", mixed, original]))
    memory = fsspec.filesystem("memory")
    memory.put(str(original), "/verified", recursive=True)
    assert is_whole("memory://verified")
    memory.rm(f"/verified/{HELD_OUT}")
    assert faults("memory://verified")[0] == f"{HELD_OUT}: is missing"
    memory.rm("/verified", recursive=True)


@pytest.mark.parametrize("overlong", ["reject", "exchanges", "proportional"])
def test_cuts_rows_and_repeats_are_whole(overlong, mixed, tmp_path):
    layout = "rows" if overlong == "exchanges" else "packed"
    settings = {"seq_len": 60, "align": 2, "overlong": overlong, "layout": layout}
    manifest = pack(f"{mixed}:1.5", tmp_path, validation=0.2, **settings)
    assert manifest.cuts.samples if overlong == "proportional" else manifest.counts.rejected
    assert is_whole(tmp_path)


def test_split_pages_are_whole(tmp_path):
    pages = write_encoded(tmp_path, random_pages(np.random.default_rng(0), 40))
    settings = {"seq_len": 24, "overlong": "split", "validation": 0.2}
    assert pack(f"{pages}:2", tmp_path / "shards", **settings).cuts.samples
    assert is_whole(tmp_path / "shards")


def test_any_changed_byte_is_found_and_a_member_is_named_with_its_key(copy):
    draw = random.Random(0)
    for name in (SHARD, HELD_OUT):
        with tarfile.open(copy / name) as tar:
            members = tar.getmembers()
        for member in draw.sample(members, 8):
            key, file = member.name.split(".", 1)
            flip(copy / name, at := member.offset_data + draw.randrange(member.size))
            assert faults(copy)[:-1] == [
                f"{name}: fails the manifest's checksum",
                f"{name}, key {key}: {file} fails its checksum",
            ]
            flip(copy / name, at)
    for path in sorted(copy.rglob("*")):
        if path.is_file() and path.name not in ("manifest.json", "rejects.jsonl"):
            flip(path, -1)
            assert f"{path.relative_to(copy)}: fails the manifest's checksum" in faults(copy)
            flip(path, -1)
    assert is_whole(copy)


def test_it_goes_on_after_a_broken_header_and_names_what_a_short_file_lost(copy):
    with tarfile.open(copy / SHARD) as tar:
        members = tar.getmembers()
    flip(copy / SHARD, members[1].offset)
    last = members[-1]
    (copy / SHARD).write_bytes((copy / SHARD).read_bytes()[: last.offset_data + 9])
    shutil.move(copy / HELD_OUT, copy / "shard-000009.tar")
    found = faults(copy)
    assert named(found, SHARD, f"byte {members[1].offset:,} begins no tar header")
    assert named(found, "key 000000000: input_ids.npy is missing")
    assert named(found, "key {}: {} has 9 of its".format(*last.name.split(".", 1)))
    assert named(found, SHARD, "bytes, but the manifest lists")
    assert named(found, f"{HELD_OUT}: is missing")
    assert named(found, "shard-000009.tar: is not in the manifest")


class Row:
    """It suits if it has an image, several documents and padding after the first."""

    def __init__(self, record):
        self.record, self.meta = record, record["meta.json"]
        self.length, self.second = record["seqlens.npy"][0], record["padded_seqlens.npy"][0]
        self.image = next((m for m in self.meta["media"] if m["kind"] == "image"), None)
        self.suits = self.image and self.length < self.second < 256
        if self.suits:
            document, start, _ = self.image["spans"][0]
            self.placeholder = record["padded_seqlens.npy"][:document].sum() + start
            self.pixels = self.image["members"]["pixels"]["file"]

    def add(self, name, place, amount=1):
        self.record[f"{name}.npy"][place] += amount

    def train(self, place):
        self.record["labels.npy"][place] = self.record["input_ids.npy"][place]

    def grow(self):
        """Twice the image, consistently, for the same placeholders."""
        self.record[self.pixels] = self.record[self.pixels].repeat(2, axis=1)
        self.image["grid"][1] *= 2
        self.image["cost"] *= 2

    def reshape(self):
        frames, height, width, _ = self.record[self.pixels].shape
        self.record["shapes"] = {self.pixels: [frames, height * 2, width // 2, 3]}


BUGS = {
    "padded lengths sum to 264": lambda r: r.add("padded_seqlens", 0, 8),
    "no multiple of --align 8": lambda r: r.add("padded_seqlens", slice(2), np.array([1, -1])),
    "not from 1 to its padded length": lambda r: r.add("seqlens", 0, 8),
    "positions do not restart and count on at token 0": lambda r: r.add("position_ids", r.second),
    "M-RoPE positions": lambda r: r.add("mrope_position_ids", np.s_[:, r.second :]),
    ": M-RoPE": lambda r: r.add("mrope_position_ids", (2, r.placeholder + 1), -1),
    "predicted across the boundary": lambda r: r.train(r.second),
    "padding is a target": lambda r: r.train(r.length),
    "is a target at token": lambda r: r.train(r.placeholder),
    "a label is not its token": lambda r: r.add("labels", r.record["labels.npy"].argmax()),
    "it has no target": lambda r: r.record["labels.npy"][: r.length].fill(-100),
    "padding is not the pad token": lambda r: r.add("input_ids", r.length),
    "outside the vocabulary at token 0": lambda r: r.add("input_ids", 0, 10**6),
    "lacks a placeholder": lambda r: r.add("input_ids", r.placeholder, -50),
    "a placeholder has no media": lambda r: r.meta["media"].remove(r.image),
    "placeholders, but its tensors give": Row.grow,
    "but pixels for": lambda r: r.image.update(cost=1),
    "but meta.json says uint8": Row.reshape,
    "spans outside its document": lambda r: r.image.update(block=[r.image["block"][0], 250, 9]),
    "turns do not follow each other": lambda r: r.meta["documents"][0]["turns"].pop(),
    "no seqlens.npy of shape": lambda r: r.meta["documents"].pop(),
    "do not lie side by side": lambda r: r.meta["documents"][0].update(role="chosen", group="g"),
}


@pytest.mark.parametrize("message", BUGS)
def test_a_broken_invariant_is_named_although_all_checksums_hold(message, copy):
    with rewritten(copy, SHARD) as records:
        key, row = next((key, row) for key, own in records.items() if (row := Row(own)).suits)
        BUGS[message](row)
    found = faults(copy)[:-1]
    assert named(found, f"{SHARD}, key {key}: ", message)
    assert all(line.startswith((f"{SHARD}, key {key}", "manifest.json")) for line in found)


def test_a_leak_a_lost_pack_a_passed_budget_and_a_stale_index_are_named(copy):
    held = [record["meta.json"] for record in read_records(copy / HELD_OUT).values()]
    with rewritten(copy, SHARD):
        pass
    assert is_whole(copy)  # Or the tests above would show nothing.
    index = (copy / f"{SHARD}.idx").read_bytes()
    with rewritten(copy, SHARD) as records:
        meta = records["000000000"]["meta.json"]
        meta["documents"][0].update(record=held[0]["documents"][0]["record"], id="b" * 600)
        key, media = next((k, m) for k, r in records.items() if (m := r["meta.json"]["media"]))
        media[0]["ref"] = next(item["ref"] for own in held for item in own["media"])
        lost, _ = records.popitem()
    (copy / f"{SHARD}.idx").write_bytes(index)
    relist(copy, f"{SHARD}.idx")
    with manifest_of(copy) as manifest:
        manifest["settings"]["documents_per_pack"], manifest["layout"] = 1, "rows"
    found = faults(copy)
    assert named(found, "key 000000000: document 0 (", "is in validation too")
    assert named(found, f"key {key}: media 0 is in validation too")
    for message in ("its size is", "exceed --documents-per-pack 1", "but the layout is rows"):
        assert named(found, "key 000000000: ", message)
    assert named(found, f"key {lost}: is only in the index")


@pytest.mark.parametrize("field", ["packs", "tokens", "targets", "read", "emitted", "validation"])
def test_a_wrong_count_is_named(field, copy):
    with manifest_of(copy) as manifest:
        (manifest["counts"] if field in manifest["counts"] else manifest)[field] += 1
    name = {"emitted": "samples", "validation": "validation samples"}.get(field, field)
    where = "" if field in ("packs", "read") else "the shards hold"
    assert named(faults(copy), f"manifest.json: gives {name} as", where)


def test_a_changed_normalisation_is_named(copy):
    with manifest_of(copy) as manifest:
        manifest["model"]["media"]["image"]["normalisation"]["mean"][0] += 0.1
    assert named(faults(copy), "manifest.json: describes another model")


def test_encoded_samples_are_held_to_their_index(mixed, tmp_path):
    copy = shutil.copytree(mixed, tmp_path / "copy")
    rows = pq.read_table(index := copy / "part-000000.parquet").to_pylist()
    rows[1]["length"] += 1
    rows[2]["offset"] += 512
    pq.write_table(pa.Table.from_pylist(rows, pq.read_schema(index)), index)
    relist(copy, index.name)
    with rewritten(copy, PART) as records:
        first = records[rows[0]["key"]]
        first["labels.npy"][0] = first["input_ids.npy"][0]
    with manifest_of(copy) as manifest:
        manifest["counts"].update(read=19, kept=19)
    expected = ["across the boundary", "its length is", "its offset is"]
    *found, count, _ = faults(copy)
    for line, row, message in zip(found, rows[:3], expected, strict=True):
        assert named([line], f"{PART}, key {row['key']}: ", message)
    assert count == "manifest.json: gives kept as 19, but its parts hold 18"


def test_a_changed_byte_of_a_part_costs_one_record_and_a_lost_header_the_rest(mixed, tmp_path):
    copy = shutil.copytree(mixed, tmp_path / "copy")
    rows = pq.read_table(copy / "part-000000.parquet").to_pylist()
    for place in (5, 16, 40, rows[1]["head_size"] - 1):
        flip(copy / PART, at := rows[1]["offset"] + place)
        assert faults(copy)[:-1] == [
            f"{PART}: fails the manifest's checksum",
            f"{PART}, key {rows[1]['key']}: fails its checksum",
        ]
        flip(copy / PART, at)
    flip(copy / PART, at := rows[-2]["offset"])
    found = faults(copy)
    assert named(found, f"{PART}: byte {at:,} begins no document")
    assert sum("is only in the index" in line for line in found) == 2


def test_half_a_pair_is_named(tmp_path):
    pair = [page(3, group="g", role=role, record=1) for role in ("chosen", "rejected")]
    (folder := write_encoded(tmp_path, [*pair, page(4)])).joinpath("rejects.jsonl").touch()
    pack(folder, tmp_path / "rows", seq_len=8, layout="rows", mix_roles=True)
    assert is_whole(folder)
    assert is_whole(tmp_path / "rows")
    with rewritten(folder, "part-000000.tar") as records:
        records["1"]["meta.json"]["documents"][0]["role"] = None
    assert named(faults(folder), "key 0: ", "lacks the other half")


def test_samples_rejects_and_moved_media_are_checked(tmp_path):
    def embedded(seed):
        write_image(path := tmp_path / "a.png", seed=seed)
        url = f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"
        return chat([("image", url), "?"], "!", id=f"s{seed}")

    records = [embedded(0), embedded(1), chat([("image", "absent.png")], "!"), {"messages": 1}]
    ingest(write_jsonl(tmp_path / "data.jsonl", records), folder := tmp_path / "samples")
    assert is_whole(folder)
    flip(folder / "media-000000.bin", -20)
    (folder / "rejects.jsonl").write_text((folder / "rejects.jsonl").read_text()[:-9])
    found = faults(folder)
    assert named(found, "rejects.jsonl: line 2 is no reject")
    assert named(found, "gives bad_record rejects as 1, but rejects.jsonl has 0")
    assert named(found, "samples-000000.parquet, key s1: ", "data.jsonl:2 has damaged media")
    assert not named(found, "key s0")
    (folder / "rejects.jsonl").write_text("")
    flip(folder / "samples-000000.parquet", 100)
    found = faults(folder)
    assert named(found, "gives rejected as 2, but rejects.jsonl has 0")
    assert named(found, "samples-000000.parquet: fails the manifest's checksum")


def test_generation_data_is_held_out_and_checked_but_has_no_processor(tmp_path):
    videos = [write_video(tmp_path / f"{i}.mp4", frames=9 * i, size=(32, 32)) for i in range(1, 5)]
    records = [{"video": video, "caption": f"Clip {i}."} for i, video in enumerate(videos)]
    tokenizer = byte_tokenizer(tmp_path / "tokenizer")
    folder = encoded(tmp_path, records, f"{tokenizer}@16", generate="video", frame_size="32x32")
    # Captions have no file, which must not make one family of all samples.
    shards = tmp_path / "shards"
    assert pack(folder, shards, seq_len=16, validation=0.25).packs in (2, 3)
    assert is_whole(folder)
    assert is_whole(shards)
    assert named(faults(shards, against_processor=2), "error", "generation data has no")
    with rewritten(shards, SHARD) as rows:
        row = rows["000000001"]
        row["media-00001-pixels.npy"] = row["media-00001-pixels.npy"][..., :2]
    assert named(faults(shards), "key 000000001", "a video, is not [frames, height, width, 3]")


def test_inspect_prints_the_validation_packs_too(original):
    keys = [(name, key) for name in (SHARD, HELD_OUT) for key in read_records(original / name)]
    assert [(line["shard"], line["key"]) for line in printed(original)] == keys


def test_the_command_exits_with_0_only_if_the_folder_is_whole(copy):
    assert command("verify", copy).returncode == 0
    flip(copy / HELD_OUT, 600)
    result = command("verify", copy)
    key = json.loads((copy / "manifest.json").read_text())["packs"]
    assert result.returncode == 1
    assert f"{HELD_OUT}, key {key:09d}: meta.json fails its checksum" in result.stdout
    (copy / "manifest.json").unlink()
    assert named(faults(copy), "error", "unfinished")
