"""The shard format, read with webdataset and tarfile."""

import json
import shutil
import subprocess
import sys
import tarfile
import zlib
from collections import Counter

import numpy as np
import pytest

from mmprep.errors import RunError, SettingsError
from tests.support.pipeline import chat, contents, encoded, pack, read_stored, rejects
from tests.support.tampering import flip


def documents(folder):
    return [d["id"] for row in read_stored(folder) for d in row["meta.json"]["documents"]]


def test_rows_follow_the_format(corpus, shards):
    alone = {sample["meta.json"]["documents"][0]["id"]: sample for sample in read_stored(corpus)}
    model = json.loads((shards / "manifest.json").read_text())["model"]
    assert sorted(documents(shards)) == sorted(alone)
    for row in read_stored(shards):
        lengths, padded, meta = row["seqlens.npy"], row["padded_seqlens.npy"], row["meta.json"]
        assert {row[f"{name}.npy"].dtype.str for name in meta["members"]} == {"<i4"}
        assert (padded.sum(), (padded % 4).any()) == (160, False)
        assert ((padded - lengths)[:-1] < 4).all()
        starts, tensors = padded.cumsum() - padded, []
        for document, start, n, room in zip(
            meta["documents"], starts, lengths, padded, strict=True
        ):
            own = alone[document["id"]]
            assert {"id", "source", "record", "group", "role", "extra"} <= document.keys()
            last = own["mrope_position_ids.npy"].max()
            tails = {
                "input_ids": np.full(room - n, model["pad_id"]),
                "labels": np.full(room - n, -100),
                "mrope_position_ids": np.tile(last + 1 + np.arange(room - n), (3, 1)),
            }
            for name, tail in tails.items():
                expected = np.concatenate([own[f"{name}.npy"], tail], axis=-1)
                assert np.array_equal(row[f"{name}.npy"][..., start : start + room], expected)
            assert row["position_ids.npy"][start : start + room].tolist() == list(range(room))
            assert row["labels.npy"][start] == -100
            tensors += [own[key] for key in sorted(own) if key.startswith("media-")]

        covered = []
        for number, (item, tensor) in enumerate(zip(meta["media"], tensors, strict=True)):
            member = item["members"]["pixels"]
            assert (item["kind"], item["encoding"]) == ("image", "decoded")
            assert member["file"] == f"media-{number:05d}-pixels.npy"
            assert (tuple(member["shape"]), member["dtype"]) == (tensor.shape, "uint8")
            assert np.array_equal(row[member["file"]], tensor)
            covered += [starts[d] + a + i for d, a, n in item["spans"] for i in range(n)]
        placeholders = row["input_ids.npy"] == model["media"]["image"]["token_id"]
        assert covered == np.flatnonzero(placeholders).tolist()


def test_the_manifest_and_the_indexes_describe_the_files(shards):
    manifest, rows = json.loads((shards / "manifest.json").read_text()), read_stored(shards)
    tokens = sum(int(row["seqlens.npy"].sum()) for row in rows)
    assert manifest["counts"] == {
        "read": 60, "kept": 60, "rejected": 0, "unselected": 0, "emitted": 60, "validation": 0
    }  # fmt: skip
    assert (manifest["format"], manifest["stage"], manifest["layout"]) == (1, "pack", "packed")
    assert (manifest["packs"], manifest["seq_len"], manifest["tokens"]) == (len(rows), 160, tokens)
    assert manifest["fill"] == pytest.approx(tokens / len(rows) / 160, abs=1e-6)
    assert manifest["targets"] == sum(int((row["labels.npy"] != -100).sum()) for row in rows)

    files = contents(shards)
    for entry in manifest["parts"] + manifest["indexes"]:
        data = files.pop(entry["name"])
        assert (len(data), zlib.crc32(data)) == (entry["size"], entry["crc32"])
    assert files.keys() == {"manifest.json", "rejects.jsonl"}

    listed = json.loads((shards / "wids-meta.json").read_text())["shardlist"]
    assert len(listed) == len(manifest["parts"]) > 8
    for entry in listed:
        with tarfile.open(shards / entry["url"]) as tar:
            members = tar.getmembers()
        assert {(m.mtime, m.uid, m.name.count("."), bool(m.pax_headers)) for m in members} == {
            (0, 0, 2, False)
        }
        firsts = [m.offset for m in members if m.name.endswith(".meta.json")]
        end = -(-(members[-1].offset_data + members[-1].size) // 512) * 512
        assert np.fromfile(shards / f"{entry['url']}.idx", "<u8").tolist() == [*firsts, end]
        assert entry["nsamples"] == len(firsts)


@pytest.mark.slow
def test_plain_webdataset_reads_the_shards_without_mmprep(shards):
    script = (
        "import glob, sys; sys.modules['mmprep'] = None; import webdataset\n"
        "rows = webdataset.WebDataset(glob.glob('*.tar'), shardshuffle=False).decode()\n"
        "print(sum(len(r['seqlens.npy']) for r in rows if r['input_ids.npy'].shape == (160,)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=shards).strip() == b"60"


def test_a_sample_longer_than_the_row_is_a_counted_reject(corpus, tmp_path):
    lengths = {
        s["meta.json"]["documents"][0]["id"]: len(s["labels.npy"]) for s in read_stored(corpus)
    }
    limit = sorted(lengths.values())[-4]
    long = {name for name, length in lengths.items() if length > limit}
    manifest = pack(corpus, tmp_path, seq_len=limit)
    assert manifest.reasons == {"too_long": len(long)}
    assert set(documents(tmp_path)) == lengths.keys() - long
    for reject in rejects(tmp_path):
        assert reject["message"].startswith(f"{lengths[reject['id']]} tokens exceed --seq-len")
        assert reject["id"] == f"a.b/{reject['record'] - 1}.x"


def test_too_many_long_samples_fail_before_any_shard_is_written(corpus, tmp_path):
    with pytest.raises(RunError, match="too_long"):
        pack(corpus, tmp_path, seq_len=40)
    assert not list(tmp_path.glob("*.tar"))


@pytest.mark.parametrize(("weight", "uses"), [(0.5, {1: 30}), (3, {3: 60}), (1.25, {1: 45, 2: 15})])
def test_weights_repeat_and_thin(weight, uses, corpus, tmp_path):
    counts = pack(f"{corpus}:{weight}", tmp_path, seq_len=256).counts
    assert Counter(Counter(documents(tmp_path)).values()) == uses
    kept = sum(uses.values())
    assert (counts.read, counts.kept, counts.unselected) == (60, kept, 60 - kept)
    assert counts.emitted == 60 * weight


def test_the_seed_alone_decides_the_order_and_lengths_do_not(corpus, tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        pack(f"{corpus}:10", tmp_path / name, seq_len=160, seed=seed)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert documents(tmp_path / "a") != documents(tmp_path / "c")
    longest = [row["seqlens.npy"].max() for row in read_stored(tmp_path / "a")]
    assert abs(np.corrcoef(longest, np.arange(len(longest)))[0, 1]) < 0.3


def test_only_folders_of_one_tokenizer_and_layout_mix(corpus, standin, tmp_path):
    def other(name, **budgets):
        return encoded(tmp_path / name, [chat("q", "a", id="new")], standin(name).path, **budgets)

    pack([corpus, other("qwen2_5_vl", max_pixels=5000)], tmp_path / "mixed", seq_len=256)
    assert len(set(documents(tmp_path / "mixed"))) == 61
    for name, what in (("text", "tokenizers"), ("qwen2_vl", "tensor layouts")):
        with pytest.raises(SettingsError, match=f"different {what}"):
            pack([corpus, other(name)], tmp_path / "out", seq_len=256)


def test_bad_settings_and_damaged_inputs_are_named(corpus, tmp_path):
    with pytest.raises(
        SettingsError, match="--align 8 must divide --seq-len 100; try --seq-len 96"
    ):
        pack(corpus, tmp_path / "out", seq_len=100, align=8)
    with pytest.raises(SettingsError, match="weight -1"):
        pack(f"{corpus}:-1", tmp_path / "out", seq_len=100)
    with pytest.raises(SettingsError, match="give the output of `mmprep encode`"):
        pack(corpus.parent / "samples", tmp_path / "out", seq_len=100)
    copy = shutil.copytree(corpus, tmp_path / "copy")
    flip(copy / "part-000000.bin", -4)
    with pytest.raises(RunError, match=r"part-000000\.bin is damaged"):
        pack(copy, tmp_path / "out", seq_len=256)
