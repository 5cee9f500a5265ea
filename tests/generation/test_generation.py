"""Generation data, from annotations to the collator's named tensors."""

from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch.nn.functional import interpolate
from torch.utils.data import DataLoader

from mmprep import Collator, PackedDataset
from mmprep.errors import SettingsError
from mmprep.generation.captions import clean_caption
from tests.support.media import all_frames, write_image, write_video
from tests.support.pipeline import DATA, chat, encoded, needs_data, pack, read_stored, rejects

T5, SMOL = "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
SPREAD = [0, 7, 14, 22, 29, 37, 44, 52, 59, 67, 74, 82, 89, 97, 104, 112, 119]


def shards(folder, records, model=f"{T5}@16", generate="video", **settings):
    pack(
        encoded(folder, records, model, generate=generate, **settings),
        folder / "shards",
        seq_len=32,
    )
    return PackedDataset(folder / "shards")


def batches(dataset, **options):
    collate = Collator(dataset, **{"caption_dropout": 0, **options})
    return {batch["id"][0]: batch for batch in map(collate, dataset)}


def indices(folder):
    (row,) = read_stored(folder / "shards")
    return row["meta.json"]["media"][1]["frame_indices"]


def float_resize(frames, scaled, size):
    """[C, T, H, W] from 0 to 255, as VACE computes it."""
    planes = torch.from_numpy(np.array(frames)).permute(0, 3, 1, 2).float()
    planes = interpolate(planes, scaled, mode="bicubic", antialias=True).clamp(0, 255)
    top, left = (scaled[0] - size[0]) // 2, (scaled[1] - size[1]) // 2
    return planes[..., top : top + size[0], left : left + size[1]].transpose(0, 1)


@pytest.mark.parametrize(
    ("text", "steps", "cleaned"),
    [
        ("A <b>Red</b> Fox, see https://example.com/x @bob", "full", "a red fox, see"),
        ("my-cute-tabby-cat-photo IMG_1.jpg", "full", "my cute tabby cat photo"),
        ('"Sunset over Lake #12 (1920x1080) FREE shipping"', "full", "sunset over lake"),
        ("C++ book,2nd 猫 ed.", "full", "c book, 2nd ed."),
        ("a dog.running fast", "full", "a dog. running fast"),
        ("<person> at 10.0.0.1 <![x ab1234 page 3", "full", "person at <! x"),
        ("CafÃ©  &amp;amp;\n Tea", "basic whitespace", "Café & Tea"),
        (" A  B ", "lower", "a  b"),
    ],
)
def test_captions_are_cleaned_as_in_the_worked_examples(text, steps, cleaned):
    assert clean_caption(text, steps.split()) == cleaned


def test_chinese_can_be_kept():
    assert clean_caption("A 猫", ["full"], chinese=True) == "a 猫"


@pytest.mark.slow
def test_each_epoch_draws_one_caption_for_all_tokenizers_as_they_would_encode_it(tmp_path):
    captions = ["A dog.", "Some pug, " * 20, "Un chien."]
    records = [{"id": i, "cap": captions} for i in range(4)]
    dataset = shards(tmp_path, records, tokenizer=[f"{SMOL}@9"], clean="none")
    expected = [
        transformers.AutoTokenizer.from_pretrained(name)(
            [*captions, ""], max_length=length, padding="max_length", truncation=True
        )
        for name, length in ((T5, 16), (SMOL, 9))
    ]

    def drawn(dataset, epoch):
        dataset.set_epoch(epoch)
        found = {}
        for name, batch in batches(dataset, caption_dropout=0.25).items():
            found[name] = choice = expected[0].input_ids.index(batch["prompt_ids"][0][0].tolist())
            for own, ids, mask in zip(
                expected, batch["prompt_ids"], batch["prompt_mask"], strict=True
            ):
                assert ids.tolist() == [own.input_ids[choice]]
                assert mask.tolist() == [own.attention_mask[choice]]
        return found

    epochs = [drawn(dataset, epoch) for epoch in range(100)]
    counts = Counter(choice for epoch in epochs for choice in epoch.values())
    assert all(70 < counts[choice] < 130 for choice in range(4))
    assert any(len(set(epoch.values())) > 2 for epoch in epochs)
    ranks = [PackedDataset(tmp_path / "shards", rank=r, world_size=2) for r in range(2)]
    assert drawn(ranks[0], 7) | drawn(ranks[1], 7) == epochs[7]
    other = PackedDataset(tmp_path / "shards", seed=1)
    assert [drawn(other, epoch) for epoch in range(5)] != epochs[:5]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("frames", "fps", "size", "keep_last", "canvas", "kept"),
    [
        (120, 24, (1280, 720), False, (480, 832), [*range(16), 17]),
        (120, 24, (1280, 720), True, (480, 832), SPREAD),
        (9, 16, (256, 256), True, (256, 256), list(range(9))),
    ],
)
def test_the_worked_examples_of_vace(frames, fps, size, keep_last, canvas, kept, tmp_path):
    record = {"video": [write_image(tmp_path / "a.bmp", *size)] * frames, "fps": fps, "cap": "x"}
    rate = {"keep_last": True} if keep_last else {"fps": 24}
    dataset = shards(tmp_path, [record], generate="vace", max_frames=17, **rate)
    batch = Collator(dataset)(dataset[0])
    assert (batch["video"].shape, indices(tmp_path)) == ((1, 3, len(kept), *canvas), kept)
    assert torch.equal(batch["src_video"], torch.zeros(1, 3, len(kept), *canvas))
    assert torch.equal(batch["src_video_mask"], torch.ones(1, 1, len(kept), *canvas))
    assert batch["src_ref_images"][0].shape == (3, 0, *canvas)


def test_target_source_mask_and_references_are_aligned(tmp_path):
    target = write_video(tmp_path / "t.mp4", 30, 16, (120, 64))
    source = write_video(tmp_path / "s.mkv", 10, 16, (240, 128))
    mask = np.zeros((64, 120, 3), np.uint8)
    mask[:, 60:, 0] = 255
    Image.fromarray(mask).save(tmp_path / "m.png")
    picture = write_image(tmp_path / "r.png", 50, 100)
    record = {"video": target, "src_video": source, "src_video_mask": "m.png", "cap": "x"}
    record["src_ref_images"] = [picture, picture]
    dataset = shards(tmp_path, [record], generate="vace", frame_size="48x32", keep_last=True)
    batch = Collator(dataset)(dataset[0])

    kept = [int(i * 9.5 / 8) for i in range(9)]
    for name, path in (("video", target), ("src_video", source)):
        expected = float_resize(all_frames(path)[0][kept], (32, 60), (32, 48))
        difference = ((batch[name][0] + 1) * 127.5 - expected).abs()
        # Two passes in 8 bits also clip between them, at the edges of the white bar.
        assert (difference.mean() < 0.4, difference.quantile(0.99) < 1.1) == (True, True)
    expected = float_resize([mask] * 9, (32, 60), (32, 48))[:1] / 255
    torch.testing.assert_close(batch["src_video_mask"][0], expected, atol=1 / 255, rtol=0)
    planes = torch.from_numpy(np.array(Image.open(picture))).permute(2, 0, 1)[None] / 127.5 - 1
    canvas = torch.ones(3, 2, 32, 48)
    canvas[..., 16:32] = interpolate(planes, (32, 16), mode="bilinear").transpose(0, 1)
    torch.testing.assert_close(batch["src_ref_images"][0], canvas, atol=1 / 254, rtol=0)


def test_a_plain_video_keeps_every_kth_frame_and_can_name_its_rate(tmp_path):
    video = write_video(tmp_path / "v.mp4", 40, 60, (96, 64))
    records = [{"file": video, "captions": "A dog."}]
    dataset = shards(tmp_path, records, fps=24, fps_in_caption=True, clean="none")
    (batch,) = batches(dataset).values()
    tokenizer = transformers.AutoTokenizer.from_pretrained(T5)
    assert tokenizer.decode(batch["prompt_ids"][0], skip_special_tokens=True) == "A dog. 20 FPS."
    expected = torch.from_numpy(all_frames(video)[0][:37:3]).permute(3, 0, 1, 2) / 127.5 - 1
    torch.testing.assert_close(batch["video"][0], expected)
    assert "src_video" not in batch


def test_a_record_has_its_own_budgets_rate_and_clip(tmp_path):
    video = write_video(tmp_path / "v.mp4", 40, 16)
    np.save(tmp_path / "a.npy", np.zeros((10, 16, 16), np.uint8))
    records = {
        "own": {"file": video, "max_frames": 5, "target_fps": 8, "max_pixels": 32 * 48},
        "clip": {"file": video, "clip": [1, 1.4], "fps": 16},
        "rated": {"file": "a.npy", "fps": 32},
        "bare": {"file": "a.npy"},
        "wrong": {"file": video, "max_frames": 4},
    }
    dataset = shards(tmp_path, [{"id": name, "cap": "x", **own} for name, own in records.items()])
    metas = [row["meta.json"] for row in read_stored(tmp_path / "shards")]
    items = {meta["documents"][0]["id"]: meta["media"][1] for meta in metas}
    assert {name: (own["frame_indices"], own["timestamps"][-1]) for name, own in items.items()} == {
        "own": ([0, 2, 4, 6, 8], 0.5),
        "clip": ([16, 17, 18, 19, 20], 0.25),
        "rated": ([0, 2, 4, 6, 8], 0.25),
        "bare": (list(range(9)), 0.5),
    }
    assert batches(dataset)["own"]["video"].shape == (1, 3, 5, 32, 48)
    assert "own budget is wrong" in rejects(tmp_path / "encoded")[0]["message"]


def test_a_pair_has_one_set_of_conditions_however_slow_its_video(tmp_path):
    video = write_video(tmp_path / "v.mp4", 3, times=[0, 200_000, 400_000], options={"bf": "0"})
    record = {"file": video, "file_rejected": video, "src_video": video, "cap": "x"}
    (batch,) = batches(shards(tmp_path, [record], generate="vace", keep_last=True)).values()
    assert [name for name in batch if name.endswith("_rejected")] == ["video_rejected"]
    assert torch.equal(batch["src_video"], batch["video_rejected"])


def test_a_tokenizer_cuts_and_pads_on_its_own_sides(tmp_path):
    sides = {"truncation_side": "left", "padding_side": "left"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL, **sides)
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(tmp_path / "left")
    captions = ["one two three four five six", "one"]
    records = [{"id": caption, "text": caption} for caption in captions]
    dataset = shards(tmp_path, records, model=f"{tmp_path / 'left'}@4")
    for caption, batch in batches(dataset).items():
        expected = tokenizer([caption], max_length=4, padding="max_length", truncation=True)
        assert batch["prompt_ids"].tolist() == expected.input_ids
    assert dataset.manifest.model.vocab_size == len(tokenizer)


def test_images_batch_as_videos_if_they_have_one_size(tmp_path):
    files = [write_image(tmp_path / f"{i}.png", 64 + 16 * i, 48) for i in range(2)]
    records = [{"file": file, "text": "x"} for file in files]
    dataset = shards(tmp_path / "fixed", records, frame_size="64x48", image_as_video=16)
    (packs,) = DataLoader(dataset, batch_size=2, collate_fn=list)
    batch = Collator(dataset, dtype=torch.bfloat16)(packs)
    assert (batch["video"].shape, batch["video"].dtype) == ((2, 3, 16, 48, 64), torch.bfloat16)
    assert batch["prompt_ids"].shape == (2, 16)
    dataset = shards(tmp_path / "own", records)
    with pytest.raises(SettingsError, match="--frame-size"):
        Collator(dataset)(list(dataset))


def test_features_pass_through_and_pairs_stay_together(tmp_path):
    good, bad = (
        {
            "video": torch.randn(4, 3, 2, generator=torch.manual_seed(seed)).bfloat16(),
            "prompt_ids": torch.arange(5) + seed,
            "prompt_mask": torch.ones(5, dtype=torch.bool),
            "id": 7,
            "more": {"fps": 24, "file": "a.mp4"},
        }
        for seed in range(2)
    )
    torch.save(good, tmp_path / "good.pt")
    torch.save(bad, tmp_path / "bad.pth")
    pair = {"id": "pair", "file": "good.pt", "file_rejected": "bad.pth", "score": 0.9}
    records = [{"id": "one", "file": "bad.pth"}, pair, {**pair, "id": "captioned", "cap": "x"}]
    found = batches(shards(tmp_path, records), dtype=torch.bfloat16)
    assert found["captioned"]["prompt_ids"].shape == (1, 16)
    assert "prompt_ids_rejected" not in found["captioned"]
    assert found["one"]["features.id"].item() == 7
    for batch, suffix, saved in (("one", "", bad), ("pair", "", good), ("pair", "_rejected", bad)):
        for name in ("video", "prompt_ids", "prompt_mask"):
            torch.testing.assert_close(found[batch][name + suffix][0], saved[name], atol=0, rtol=0)
    assert (found["one"]["more.fps"].item(), found["pair"]["extra"]) == (24, [{"score": 0.9}])


def test_what_a_generator_cannot_take_is_rejected_with_its_cause(tmp_path):
    class Call:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    torch.save({"video": Call()}, tmp_path / "call.pt")
    torch.save({"a/b": torch.ones(1)}, tmp_path / "name.pt")
    image, wide = write_image(tmp_path / "a.png"), write_image(tmp_path / "b.png", 99)
    causes = {
        "weights only": {"file": "call.pt"},
        "'a/b'": {"file": "name.pt"},
        "cannot be aligned": {"image": image, "src_video_mask": wide, "cap": "x"},
        "one too many": {"images": [image, wide], "cap": "x"},
        "is no image": {"audio": image, "cap": "x"},
        "a conversation": chat("q", "a"),
        "cannot spell": {"text": "a </s> b"},
        "is no readable": {"file": image, "file_rejected": "name.pt.mp4", "cap": "x"},
    }
    (tmp_path / "name.pt.mp4").write_text("<html>")
    dataset = shards(tmp_path, [*causes.values(), {"text": "x"}], generate="vace", clean="none")
    for cause, reject in zip(causes, rejects(tmp_path / "encoded"), strict=True):
        assert cause in reject["message"]
    assert (len(dataset), (tmp_path / "touched").exists()) == (1, False)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_frames": 16}, r"not 4k \+ 1; try 13"),
        ({"clean": "ful"}, "did you mean 'full'"),
        ({"max_tiles": 4}, "--max-tiles does not apply to --generate"),
        ({"generate": None, "keep_last": True}, "add --generate"),
        ({"generate": None, "model": T5}, "--generate"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message, tmp_path):
    with pytest.raises(SettingsError, match=message):
        shards(tmp_path, [{"text": "x"}], **settings)


@pytest.mark.slow
@needs_data
@pytest.mark.long
def test_real_videos_with_their_still_masks(tmp_path):
    files = {path.name: path for path in (DATA / "vace").rglob("*") if path.is_file()}
    masks = {Image.open(p).size: str(p) for name, p in files.items() if name.endswith(".png")}
    videos = {
        all_frames(p)[0].shape[2:0:-1]: str(p) for n, p in files.items() if n.endswith(".mp4")
    }
    pictures = [str(path) for name, path in files.items() if name.endswith(".jpg")]
    records = [
        {
            "id": size[0],
            "video": video,
            "src_video_mask": masks[size],
            "src_ref_images": pictures,
            "cap": "x",
        }
        for size, video in videos.items()
    ]
    found = batches(shards(tmp_path, records, generate="vace", max_frames=17))
    assert found["1280"]["video"].shape == (1, 3, 17, 480, 832)
    # Its 25 frames at 25 a second last for 13 at the training rate.
    assert found["512"]["src_video_mask"].shape == (1, 1, 13, 768, 512)
    assert found["512"]["src_ref_images"][0].shape == (3, 3, 768, 512)
