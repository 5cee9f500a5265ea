"""`--store compact` gives the decoded store's batches from fewer bytes."""

import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from mmprep import Collator, PackedDataset
from mmprep.models.parts import planned
from mmprep.pack.curate.distance import distances
from tests.support.lookalikes import chart, form, screenshot
from tests.support.media import (
    picture,
    write_compressed_sound,
    write_image,
    write_sound,
    write_video,
)
from tests.support.pipeline import chat, encode, ingest, pack, read_stored, rejects, write_jsonl

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOWERS = ["google/siglip-base-patch16-224", "facebook/dinov2-small"]


def part(kind, **fields):
    return {
        "messages": [
            {"role": "user", "content": [{"type": kind, **fields}]},
            chat("q", "a")["messages"][1],
        ]
    }


def pictures(folder):
    files = [write_image(folder / f"{i}.jpg", 150 + 90 * i, 130, seed=i) for i in range(2)]
    frames = [write_image(folder / f"frames/{i}.jpg", 120, 90, seed=i) for i in range(5)]
    video = write_video(folder / "v.mp4", 30, size=(128, 96))
    return [
        chat([("image", files[0])], "a"),
        chat([("image", file) for file in files], "a"),
        part("video", path=video, clip=[0.5, 2.5]),
        part("video", frames=frames[::-1], fps=2),
        part("video", path=str(folder / "frames"), fps=2),
    ]


def sounds(folder):
    files = [write_compressed_sound(folder / "a.m4a", "aac", 32), write_sound(folder / "a.ogg", 3)]
    return [part("audio", path=files[0]), part("audio", path=files[1], clip=[0.5, 2.5])]


def generation(folder):
    video, mask = write_video(folder / "v.mp4", 9, 16), write_image(folder / "m.jpg", 96, 64)
    record = {"video": video, "src_video": video, "src_video_mask": mask, "cap": "x"}
    return [record, {**record, "clip": [0.2, None]}]


def both_stores(folder, records, workers=0, **settings):
    """Checks that the batches are equal. Returns the compact entries, and the ratio of bytes."""
    ingest(write_jsonl(folder / "a.jsonl", records), folder / "samples", strict=True)
    sizes = []
    for store in ("decoded", "compact"):
        encode(folder / "samples", folder / store, store=store, strict=True, **settings)
        manifest = pack(folder / store, folder / f"{store}-shards", seq_len=16384, strict=True)
        sizes.append(sum(part.size for part in manifest.parts))
    shutil.rmtree(folder / "media")
    decoded, compact = (PackedDataset(folder / f"{s}-shards") for s in ("decoded", "compact"))
    expected = {p.record.meta.documents[0].id: Collator(decoded)(p) for p in decoded}
    for own in DataLoader(compact, batch_size=None, num_workers=workers):
        ours, theirs = Collator(compact)(own), expected.pop(own.record.meta.documents[0].id)
        assert ours.pop("id", 0) == theirs.pop("id", 0)
        torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
    assert not expected
    if not compact.manifest.model.generation:
        bare = PackedDataset(folder / "compact-shards", media=False)
        assert torch.equal(
            Collator(bare)(bare[0])["input_ids"], Collator(compact)(compact[0])["input_ids"]
        )
    entries = [
        item for row in read_stored(folder / "compact") for item in row["meta.json"]["media"]
    ]
    return [entry["encoding"] for entry in entries], sizes[1] / sizes[0]


@pytest.fixture
def media(tmp_path):
    (tmp_path / "media" / "frames").mkdir(parents=True)
    return tmp_path / "media"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "make", "settings"),
    [
        ("qwen2_5_vl", pictures, {"workers": 1}),
        ("smolvlm2", pictures, {"max_tiles": 4, "max_frames": 3}),
        ("onevision", pictures, {"max_frames": 3}),
        (SMOL, pictures, {"preset": "nemo-qwen2-vl"}),
        (
            SMOL,
            pictures,
            {"vision_tower": TOWERS, "image_mode": "pad", "sam_frames": True, "points": 4},
        ),
        ("flamingo", sounds, {"audio_level": "peak", "window_overlap": 5}),
    ],
)
def test_the_batches_are_the_same(model, make, settings, media, standin, tmp_path):
    path = model if "/" in model else standin(model).path
    encodings, ratio = both_stores(tmp_path, make(media), model=path, **settings)
    assert (set(encodings), ratio < 0.8) == ({"original"}, True)


@pytest.mark.slow
def test_generation_data_too(media, tmp_path):
    settings = {"model": "google-t5/t5-small", "generate": "vace", "frame_size": "192x128"}
    encodings, _ = both_stores(tmp_path, generation(media), **settings)
    assert encodings == ["decoded", "original", "original", "original"] * 2


def test_an_item_stays_decoded_if_that_is_smaller_or_its_video_is_long(media, standin, tmp_path):
    still = np.zeros((2, 16, 16, 3), np.uint8)
    np.save(media / "a.npy", still.repeat(20, 1).repeat(20, 2))
    long = write_video(media / "long.mp4", 300, size=(32, 32), options={"crf": "50"})
    large = write_image(media / "large.png", 600, 600)
    records = [
        part("video", path=long),
        part("image", path=large),
        part("video", path=str(media / "a.npy")),
    ]
    settings = {
        "max_frames": 4,
        "max_pixels": 10_000,
        "video_min_pixels": 50_000,
        "video_max_pixels": 60_000,
    }
    assert (media / "long.mp4").stat().st_size < 50_000
    encodings, _ = both_stores(tmp_path, records, model=standin("qwen2_5_vl").path, **settings)
    assert encodings == ["decoded"] * 3


def test_jpegs_are_checked_and_measured_without_being_resized(standin, tmp_path, monkeypatch):
    def saved(name, image):
        image.convert("RGB").save(tmp_path / name, quality=95)
        return tmp_path / name

    speck = Image.new("L", (800, 800), 255)
    speck.putpixel((9, 9), 200)
    pages = [form(0), chart(1), screenshot(2), picture(1601, 803), picture(201, 199), speck]
    files = [saved(f"{number}.jpg", page) for number, page in enumerate(pages)]
    files += [saved("white.jpg", Image.new("L", (800, 800), 255)), saved("a.png", form(3))]
    data = bytearray(files[3].read_bytes())
    (short := tmp_path / "short.jpg").write_bytes(data[: len(data) * 9 // 10])
    data[len(data) // 2 : len(data) // 2 + 2] = b"\xff\xd9"
    (torn := tmp_path / "torn.jpg").write_bytes(data)
    records = [chat([("image", file)], "a") for file in [*files, short, torn]]
    ingest(write_jsonl(tmp_path / "data.jsonl", records), tmp_path / "samples")

    def measured(store):
        encode(
            tmp_path / "samples", tmp_path / store, model=standin("qwen2_5_vl").path, store=store
        )
        assert [reject["record"] for reject in rejects(tmp_path / store)] == [9, 10]
        table = pq.read_table(tmp_path / store / "measures" / "part-000000.parquet")
        signatures = b"".join(row[0] for row in table["signature"].to_pylist())
        others = table.drop_columns("signature").to_pylist()
        return np.frombuffer(signatures, np.uint8).reshape(len(files), -1), others

    whole, facts = measured("decoded")
    monkeypatch.setattr(planned, "render", None)
    small, same = measured("compact")
    assert same == facts
    assert [row["blank"] for row in same[5:7]] == [[False], [True]]
    assert distances("image", whole, small, (np.full(len(files), np.nan),) * 2).max() < 0.4
