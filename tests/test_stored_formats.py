"""Outputs of each format, made from the `train.jsonl` beside them, still open whole."""

import io
import shutil
from contextlib import nullcontext

import pytest
import torch
import transformers
from PIL import Image

from mmprep import Collator, PackedDataset, prompt_batches
from mmprep.verify.command import verify
from tests.support.pipeline import ROOT, encode, pack, rejects
from tests.support.samples import content, outline, printed

STORED = ROOT / "tests" / "fixtures" / "format-1"
WITH_A_STORE = STORED.with_name("media-store")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLIP_MEAN = torch.tensor([0.48145466, 0.4578275, 0.40821073])
CLIP_STD = torch.tensor([0.26862954, 0.26130258, 0.27577711])


def assert_trains_on_the_records(shards, copies, pair=("4", "5")):
    dataset = PackedDataset(shards)
    with pytest.warns(UserWarning, match="preference pairs") if pair else nullcontext():
        batch = Collator(dataset)(list(dataset))
    targets = batch["labels"][batch["labels"] >= 0]
    text = transformers.AutoTokenizer.from_pretrained(MODEL).decode(targets)
    assert sorted(text.split("<|im_end|>")) == sorted(["", *["Red.", "The blue.", *pair] * copies])

    def colours(key):
        """[patches, frames, 3], from 0 to 1."""
        return batch[key].view(-1, 3, 2, 196).mean(-1).mT * CLIP_STD + CLIP_MEAN

    red, film = torch.tensor([[1.0, 0, 0]] * 2), torch.tensor([[0.0, 0, 0], [0, 0, 1]])
    for key, expected in (("pixel_values", red), ("pixel_values_videos", film)):
        torch.testing.assert_close(colours(key), expected.expand(16 * copies, 2, 3))


@pytest.mark.parametrize("name", ["samples", "encoded", "compact", "shards"])
def test_each_output_verifies(name):
    assert verify(str(STORED / name), print)


def test_a_media_store_and_the_shards_that_link_to_it(tmp_path):
    for name in ("encoded", "linked"):
        assert verify(str(WITH_A_STORE / name), print)
    assert_trains_on_the_records(WITH_A_STORE / "linked", 1, pair=())
    pack(WITH_A_STORE / "encoded", tmp_path / "shards", seq_len=128)
    assert_trains_on_the_records(tmp_path / "shards", 1, pair=())


def test_dense_parts_are_packed_beside_tars(tmp_path):
    dense = STORED.with_name("dense-parts") / "encoded"
    assert verify(str(dense), print)
    assert pack([dense, WITH_A_STORE / "encoded"], tmp_path / "shards", seq_len=256).packs == 1
    assert_trains_on_the_records(tmp_path / "shards", 2, pair=())


def test_an_older_folder_is_updated_in_its_place(tmp_path):
    folder = shutil.copytree(STORED / "encoded", tmp_path / "encoded")
    settings = {"model": MODEL, "preset": "nemo-qwen2-vl", "max_pixels": 3136}
    encode(STORED / "samples", folder, overwrite=True, **settings)
    pack(folder, tmp_path / "shards", seq_len=128)
    assert_trains_on_the_records(tmp_path / "shards", 1)


def test_samples_print():
    red, _, pair = printed(STORED / "samples")
    picture = Image.open(io.BytesIO(content(red["messages"][0]["content"][0])))
    assert (picture.getpixel((0, 0)), red["extra"]) == ((255, 0, 0), {"score": 1})
    assert outline(pair) == ["user: 2+2?", "chosen assistant: 4", "rejected assistant: 5"]
    assert [reject["id"] for reject in rejects(STORED / "samples")] == ["lost"]


def test_each_output_feeds_the_next_stage(tmp_path):
    assert_trains_on_the_records(STORED / "shards", 2)
    settings = {"model": MODEL, "preset": "nemo-qwen2-vl", "max_pixels": 3136}
    encode(STORED / "samples", tmp_path / "encoded", **settings)
    pack(
        [tmp_path / "encoded", STORED / "encoded", STORED / "compact"],
        tmp_path / "shards",
        seq_len=128,
    )
    assert_trains_on_the_records(tmp_path / "shards", 3)


def test_stored_roles_and_loss_weights_keep_their_meaning(tmp_path):
    """The shards have the encoded folder with a loss weight of 2, and its records as prompts."""
    stored = STORED.with_name("post-training")
    good, _, talk = printed(stored / "samples")
    assert (good["loss_weight"], talk["messages"][1]["weight"]) == (0.5, 3)
    pack(f"own={stored / 'encoded'}", tmp_path, seq_len=256, mix_roles=True, loss_weight="own=2")
    for dataset in map(PackedDataset, (tmp_path, stored / "shards")):
        batch = Collator(dataset, per_document=True)(list(dataset))
        documents = batch["documents"]
        sums = zip(documents.ids, documents.sum(batch["loss_weights"]).tolist(), strict=True)
        # Each answer is a digit and an end marker.
        assert sorted(s for s in sums if s[1]) == [
            ("bad", 4),
            ("good", 2),
            ("talk", 4),
            ("talk", 12),
        ]
        assert documents.ids[documents.undesirable.item()] == "bad"
    (prompts,) = prompt_batches(dataset)
    asked = zip(prompts.sources, prompts.ids, prompts.ground_truths, strict=True)
    found = {name: truth for source, name, truth in asked if source == "prompts"}
    assert found == {"good": "4", "bad": None, "talk": "3"}
