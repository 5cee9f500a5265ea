"""Batches for the trainers behind the presets. The forms are those of their own collators."""

from functools import cache

import pytest
import torch

from mmprep import Collator, PackedDataset
from mmprep.errors import SettingsError
from tests.support.checkpoints import byte_tokenizer
from tests.support.media import write_image, write_sound, write_video
from tests.support.pipeline import chat, encoded, pack

TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"


@pytest.fixture(scope="module")
def shards_for(tmp_path_factory):
    """One pack with a document for each kind, and one with a document of text."""
    folder = tmp_path_factory.mktemp("presets")
    tokenizer = byte_tokenizer(folder, "<|im_start|>", "<|im_end|>", chat_template=TEMPLATE)
    files = {
        "image": write_image(folder / "a.png", 120, 60),
        "video": write_video(folder / "a.mp4", 4, 2, (64, 32)),
        "audio": write_sound(folder / "a.flac", 31, 2000),
    }

    @cache
    def make(preset, kinds, **settings):
        work = tmp_path_factory.mktemp(preset)
        records = [chat([(kind, files[kind]), "What?"], f"A {kind}.") for kind in kinds.split()]
        records.append(chat("A question that is longer than the others?", "Yes."))
        samples = encoded(work, records, tokenizer, preset=preset, **settings)
        pack(samples, work / "shards", seq_len=4096, align=4)
        return PackedDataset(work / "shards")

    return make


def both(dataset, trainer, collapse, **options):
    """The trainer's batch, which has the documents' tokens, and the plain one with their media."""
    batch = Collator(dataset, trainer=trainer, **options)(dataset[0])
    plain = Collator(dataset, trainer="padded", collapse=collapse)(dataset[0])
    assert batch["attention_mask"].dtype == torch.bool
    for key in ("input_ids", "labels", "attention_mask"):
        assert torch.equal(batch[key].long(), plain[key])
    return batch, plain


def kinds_of(dataset):
    """Of each document's item, or None."""
    meta = dataset[0].record.meta
    kinds = {item.block[0]: item.kind for item in meta.media}
    return [kinds.get(number) for number in range(len(meta.documents))]


@pytest.mark.parametrize("mode", ["tiles", "s2"])
def test_vila_gets_a_list_of_tiles_and_a_block_size_for_each_placeholder(mode, shards_for):
    dataset = shards_for("vila", "image video", image_mode=mode, max_frames=2)
    batch, plain = both(dataset, "vila", collapse=True)
    assert torch.equal(torch.stack(batch["media"]["image"]), plain["pixel_values"])
    sizes = batch["media_config"]["image"]["block_sizes"]
    assert (
        len(sizes) == (batch["input_ids"] == dataset.manifest.model.media["image"].token_id).sum()
    )
    # In scales, an image has 1 and 4 tiles before those of its last scale.
    assert sum(5 + s[0] * s[1] if s else 1 for s in sizes) == len(batch["media"]["image"])
    assert any(sizes) == (mode == "s2")


@pytest.mark.filterwarnings("ignore:Audio Flamingo")
def test_flamingo_gets_each_window_and_its_masks(shards_for):
    batch, plain = both(shards_for("audio-flamingo-3", "audio"), "audio-flamingo-3", collapse=True)
    assert torch.equal(torch.stack(batch["media"]["sound"]), plain["input_features"])
    masks = {name: torch.stack(each) for name, each in batch["media_meta"].items()}
    assert masks["sound_feature_masks"].sum(-1).tolist() == [[3000], [100]]
    assert masks["sound_embed_masks"].sum(-1).tolist() == [750, 25]

    text = shards_for("audio-flamingo-3", "")
    dummy = Collator(text, trainer="audio-flamingo-3", dummy_media=True)(text[0])
    assert [mask.sum() for mask in dummy["media_meta"]["sound_embed_masks"]] == [10]
    assert (dummy["labels"][-1] == -100).all()
    with pytest.warns(UserWarning, match='give trainer="audio-flamingo-3"'):
        Collator(text)


def test_longvu_gets_an_entry_for_each_row_and_tower(shards_for):
    dataset = shards_for("longvu", "image video")
    (batch, plain), kinds = both(dataset, "longvu", collapse=True), kinds_of(dataset)
    sizes = {"image": (120, 60), "video": (32, 64), None: (384, 384)}
    assert batch["image_sizes"] == [sizes[kind] for kind in kinds]
    for entries, key in zip(batch["images"], ("pixel_values", "pixel_values_2"), strict=True):
        assert [entry.ndim for entry in entries] == [3 + (kind == "video") for kind in kinds]
        shown = [e.view(-1, *e.shape[-3:]) for e, kind in zip(entries, kinds, strict=True) if kind]
        assert torch.equal(torch.cat(shown), plain[key])
        assert not entries[kinds.index(None)].any()
    text = shards_for("longvu", "")
    images = Collator(text, trainer="longvu")(text[0])["images"]
    assert [tower.shape for tower in images] == [(1, 3, 384, 384), (1, 3, 378, 378)]


def test_nemo_gets_shifted_labels_in_rows_of_a_multiple_of_64(shards_for):
    dataset = shards_for("nemo-qwen2-vl", "image video")
    batch, plain = (Collator(dataset, trainer=t)(dataset[0]) for t in ("nemo-qwen2-vl", "padded"))
    real, width = plain["attention_mask"].bool(), plain["labels"].shape[1]
    assert batch["input_ids"].shape[1] == -(-width // 64) * 64
    assert torch.equal(batch["input_ids"][:, :width], plain["input_ids"] * real)
    assert torch.equal(batch["labels"][:, : width - 1], plain["labels"][:, 1:])
    assert (batch["labels"][:, width - 1 :] == -100).all()
    assert torch.equal(batch["loss_mask"], (batch["labels"] >= 0).float())
    for key in ("pixel_values", "image_grid_thw", "pixel_values_videos", "video_grid_thw"):
        assert torch.equal(batch[key], plain[key])


@pytest.mark.parametrize("dummy_media", [False, True])
def test_mindspeed_gets_flags_and_for_text_a_tile_whose_flag_is_0(dummy_media, shards_for):
    for kinds, flag in (("image", 1), ("", 0)):
        dataset = shards_for("mindspeed-internvl", kinds)
        batch = Collator(dataset, trainer="mindspeed-internvl", dummy_media=dummy_media)(dataset[0])
        placeholders = batch["input_ids"] == dataset.manifest.model.media["image"].token_id
        assert batch["image_flags"].tolist() == [flag] * len(batch["pixel_values"])
        assert placeholders.sum() == 256 * batch["image_flags"].sum()
        assert (batch["labels"] >= 0).any(1).all()
    both(shards_for("mindspeed-internvl", "image"), "mindspeed-internvl", collapse=False)


def test_what_a_trainer_would_misread_is_refused(shards_for):
    dataset = shards_for("longvu", "image video")
    for other, trainer in (
        (dataset, "vila"),
        (shards_for("longvu", "", placeholders="tokens"), "longvu"),
    ):
        with pytest.raises(SettingsError, match=f"shards of `encode --preset {trainer}`"):
            Collator(other, trainer=trainer)
    with pytest.raises(SettingsError, match="remove split"):
        Collator(dataset, trainer="longvu", split="zigzag", sp_size=2)
    with pytest.raises(SettingsError, match='remove mean="sample"'):
        Collator(dataset, trainer="longvu", mean="sample")(dataset[0])
    with pytest.raises(SettingsError, match="remove media=False"):
        Collator(dataset, trainer="longvu")(PackedDataset(dataset.folder, media=False)[0])
