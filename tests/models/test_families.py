"""A family with a new layout and new per-token arrays, from one file of another package."""

import copy
import importlib
import json
import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from msgspec.structs import force_setattr
from PIL import Image

from mmprep import Collator, PackedDataset, prompt_batches
from mmprep.errors import RunError, SettingsError
from mmprep.format.layouts import Layout
from mmprep.format.model import TokenArray
from mmprep.models.families import all_families
from mmprep.verify.command import verify
from tests.support.media import write_image, write_video
from tests.support.pipeline import (
    ROOT,
    chat,
    command,
    encoded,
    pack,
    read_stored,
    write_jsonl,
)
from tests.support.plugins import install, retyped

HEIGHTS = {"one": [5], "two": [3, 7], "none": []}
REGISTERED = {"families": ["stripes = stripes:STRIPES"], "layouts": ["stripes = stripes:Stripes"]}


@pytest.fixture(scope="module")
def work(tmp_path_factory, standin):
    """A folder with the package, its checkpoint and its samples."""
    folder = tmp_path_factory.mktemp("stripes")
    install(folder / "site", "stripes", **REGISTERED)
    retyped(standin("llava").path, folder / "model", "llava_next")
    images = {h: write_image(folder / f"{h}.png", 9, h, seed=h) for h in (3, 5, 7)}
    records = [
        chat([*(("image", images[h]) for h in heights), "What is shown?"], "Stripes.", id=name)
        for name, heights in HEIGHTS.items()
    ]
    write_jsonl(folder / "records.jsonl", records)
    return folder


@pytest.fixture
def stripes(work, monkeypatch):
    monkeypatch.syspath_prepend(work / "site")
    return importlib.import_module("stripes")


@pytest.fixture(scope="module")
def shards(work):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(work / "site")
        pack(encode_records(work, work), work / "shards", seq_len=512, align=4)
    return work / "shards"


def encode_records(work, folder):
    records = map(json.loads, (work / "records.jsonl").read_text().splitlines())
    return encoded(folder, list(records), str(work / "model"))


def expected_numbers(ids, image_id, heights):
    numbers = torch.zeros_like(ids)
    numbers[ids == image_id] = torch.tensor(
        [n + 1 for n, h in enumerate(heights) for _ in range(h)]
    ).long()
    return numbers


def stored_documents(shards):
    (row,) = read_stored(shards)
    names = [document["id"] for document in row["meta.json"]["documents"]]
    return names, row["seqlens.npy"].tolist(), row["padded_seqlens.npy"].tolist()


def test_the_batch_has_its_tensors_and_its_arrays_with_their_padding(
    shards, stripes, work, standin
):
    dataset, image_id = PackedDataset(shards), standin("llava").processor.image_token_id
    batch = Collator(dataset)(dataset[0])
    names, lengths, padded = stored_documents(shards)
    rows = [np.asarray(Image.open(work / f"{h}.png"))[:, :4] for n in names for h in HEIGHTS[n]]
    assert torch.equal(
        batch["stripe_values"], torch.from_numpy(np.concatenate(rows)).flatten(1) / 255
    )
    pieces = (batch[key][0].split(padded) for key in ("input_ids", "image_numbers"))
    for name, length, ids, numbers in zip(names, lengths, *pieces, strict=True):
        assert torch.equal(
            numbers[:length], expected_numbers(ids[:length], image_id, HEIGHTS[name])
        )
        assert (numbers[length:] == -1).all()
    assert padded != lengths
    assert torch.equal(batch["counters"], 1 + batch["position_ids"].expand(2, 1, -1))


def test_every_kind_of_batch_keeps_the_arrays_beside_their_tokens(shards, stripes, standin):
    dataset, image_id = PackedDataset(shards), standin("llava").processor.image_token_id
    kinds = [{"trainer": "padded"}, {"trainer": "megatron"}]
    kinds += [{"split": "zigzag", "sp_size": 2, "sp_rank": rank} for rank in range(2)]
    batches = [Collator(dataset, **options)(dataset[0]) for options in kinds]
    (prompts,) = prompt_batches(dataset)
    for batch in [*batches, prompts.inputs]:
        ids = batch.get("input_ids", batch.get("tokens"))
        assert torch.equal(batch["image_numbers"] > 0, ids == image_id)
        assert batch["counters"].shape == (2, *ids.shape)
    for batch in (batches[0], prompts.inputs):
        mask = batch["attention_mask"]
        assert (batch["image_numbers"][mask == 0] == -1).all()
        assert torch.equal(batch["counters"][1][mask == 1], mask.cumsum(1)[mask == 1])
    with pytest.raises(SettingsError, match="positions each placeholder"):
        Collator(dataset, collapse=True)


def test_a_dummy_and_a_cut_keep_the_arrays_right(stripes, work, tmp_path):
    record = chat("word " * 60, "word " * 60)
    folder = encoded(tmp_path, [record], str(work / "model"))
    assert pack(folder, tmp_path / "shards", seq_len=64, overlong="proportional").cuts.samples == 1
    dataset = PackedDataset(tmp_path / "shards")
    batch = Collator(dataset, dummy_media=True)(dataset[0])
    assert batch["stripe_values"].shape == (1, 12)
    assert batch["image_numbers"][0].tolist() == [0] * 64 + [1]
    assert batch["counters"][1, 0].tolist() == [*range(1, 65), 0]


def test_a_header_that_was_not_stored_is_text_and_not_padding(shards, stripes):
    dataset = PackedDataset(shards)
    force_setattr(dataset.manifest.sources[0].model, "prompt_ids", [5, 6])
    (prompts,) = prompt_batches(dataset)
    inputs = prompts.inputs
    assert inputs["input_ids"][:, -2:].tolist() == [[5, 6]] * 3
    assert inputs["image_numbers"][:, -2:].tolist() == [[0, 0]] * 3
    assert torch.equal(inputs["counters"][0, :, -1], inputs["attention_mask"].sum(1))


def test_parts_that_only_plan_get_boxes_and_the_compact_store(standin, tmp_path, monkeypatch):
    site = install(tmp_path / "site", "planning", families=["planning = planning:PLANNING"])
    monkeypatch.syspath_prepend(site)
    model = str(retyped(standin("llava").path, tmp_path / "model", "llava_next"))
    photo, video = write_image(tmp_path / "a.jpg", 80, 40), write_video(tmp_path / "a.mp4")
    records = [chat([("image", photo), "q"], "a"), chat([("video", video), "q"], "a")]
    records[0]["messages"][1]["content"].append({"type": "box", "box": [20, 10, 40, 40]})
    batches = []
    for store in ("decoded", "compact"):
        folder = encoded(
            tmp_path / store, records, model, store=store, template="vicuna_v1", strict=True
        )
        pack(folder, tmp_path / store / "shards", seq_len=1024)
        dataset = PackedDataset(tmp_path / store / "shards")
        batches.append(Collator(dataset)(dataset[0]))
    assert [row["meta.json"]["media"][0]["encoding"] for row in read_stored(folder)] == [
        "original"
    ] * 2
    assert batches[0]["pixel_values"].shape == (9, 3, 64, 64)
    assert torch.equal(batches[0]["pixel_values"], batches[1]["pixel_values"])
    text = standin("llava").tokenizer.decode(batches[0]["input_ids"][0])
    assert "[0.25, 0.25, 0.5, 1.0]" in text.replace("0.50", "0.5").replace("1.00", "1.0")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("llava", {"vision_feature_select_strategy": "full"}, "tokens for each image tile is 16"),
        ("qwen2_5_vl", {"tokens_per_second": 25}, "tokens_per_second is"),
    ],
)
def test_a_family_without_a_check_gets_that_of_its_model_type(
    name, change, message, standin, tmp_path, monkeypatch
):
    """It does so beside a plugin that cannot be loaded, too."""
    pack(encoded(tmp_path, [chat("q", "a")], standin(name).path), tmp_path / "shards", seq_len=256)
    dataset, model = PackedDataset(tmp_path / "shards"), copy.deepcopy(standin(name).model)
    force_setattr(dataset.manifest.model, "family", "another-packages")
    monkeypatch.syspath_prepend(install(tmp_path / "site", families=["broken = absent:FAMILY"]))
    dataset.check(model)
    for config in (model.config, model.config.vision_config):
        config.update(change)
    with pytest.raises(SettingsError, match=message):
        dataset.check(model)


def test_verify_holds_it_to_its_own_layout_and_padding(shards, stripes):
    assert "is whole" in verify(str(shards), print)[0]
    text = (shards / "manifest.json").read_text()
    for old, new, fault in (
        ('"width": 4', '"width": 5', "is 4 wide"),
        ('"padding": -1', '"padding": 7', "image_numbers is not padded as the model says"),
    ):
        (shards / "manifest.json").write_text(text.replace(old, new))
        faults = []
        try:
            with pytest.raises(RunError):
                verify(str(shards), faults.append)
        finally:
            (shards / "manifest.json").write_text(text)
        assert any(fault in found.message for found in faults)


@pytest.mark.slow
@pytest.mark.long
def test_the_commands_find_it_through_its_entry_points(work, shards, tmp_path):
    installed = {
        "env": {**os.environ, "PYTHONPATH": os.pathsep.join([str(work / "site"), str(ROOT)])}
    }
    for line in (
        ("encode", work / "samples", "-o", tmp_path / "encoded", "--model", work / "model"),
        ("pack", tmp_path / "encoded", "-o", tmp_path / "shards", "--seq-len", 512, "--align", 4),
        ("verify", tmp_path / "shards"),
        ("inspect", tmp_path / "shards", "--html", tmp_path / "page.html"),
    ):
        result = command(*line, **installed)
        assert result.returncode == 0, result.stdout + result.stderr
    name = "shard-000000.tar"
    assert (tmp_path / "shards" / name).read_bytes() == (shards / name).read_bytes()
    assert (tmp_path / "page.html").read_text().count("the stripes") >= 3
    assert "rows [5, 4, 3]" in command("inspect", shards, "--id", "one", **installed).stdout


def test_a_reader_without_the_package_refuses_its_shards(shards):
    requires = json.loads((shards / "manifest.json").read_text())["requires"]
    assert requires == ["layout:stripes", "token-arrays"]
    with pytest.raises(SettingsError, match=r"shards cannot be opened: .*'stripes'.*install the"):
        PackedDataset(shards)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({TokenArray("labels"): None}, "names a per-token array 'labels'"),
        ({TokenArray("A.b"): None}, "names a per-token array 'A.b'"),
        ({TokenArray("short"): lambda ids, *_: ids[1:]}, "the family made short as"),
        ({TokenArray("halves"): lambda ids, *_: ids / 2}, "the family made halves as float64"),
    ],
)
def test_a_wrong_array_stops_the_run(arrays, message, stripes, work, tmp_path, monkeypatch):
    monkeypatch.setattr(stripes, "STRIPES", replace(stripes.STRIPES, token_arrays=arrays))
    with pytest.raises(SettingsError, match=message):
        encode_records(work, tmp_path)


def test_a_layout_that_readers_could_not_use_stops_the_run(stripes, work, tmp_path, monkeypatch):
    monkeypatch.setattr(stripes.Stripes, "dummy", Layout.dummy)
    with pytest.raises(SettingsError, match="Stripes lacks `dummy`"):
        encode_records(work, tmp_path)


def test_a_layout_must_be_registered(work, tmp_path, monkeypatch):
    site = install(tmp_path / "site", "stripes", families=REGISTERED["families"])
    monkeypatch.syspath_prepend(site)
    with pytest.raises(SettingsError, match=r"'stripes' is unknown.*mmprep\.layouts"):
        encode_records(work, tmp_path)


def test_a_broken_registration_is_named(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(install(tmp_path, families=["corners = json:dumps"]))
    with pytest.raises(SettingsError, match=r"'corners'.*json:dumps.*not a Family"):
        all_families()
