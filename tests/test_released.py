"""Programs that were written against a release keep working."""

import os

import numpy as np
import pytest
import torch
from PIL import Image

from mmprep import Collator, PackedDataset
from tests.support.media import all_frames, write_image, write_video
from tests.support.pipeline import (
    ROOT,
    chat,
    command,
    encoded,
    ingest,
    pack,
    read_stored,
    write_jsonl,
)
from tests.support.plugins import install, retyped
from tools.surface import surface

RELEASES = sorted((ROOT / "tests" / "fixtures" / "surface").glob("*.txt"))
FAMILIES = ["own = released_family:OWN", "shared = released_family:SHARED"]


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_every_import_argument_flag_and_recipe_key_is_still_offered(release):
    promised = set(release.read_text().splitlines())
    assert len(promised) > 1000
    assert sorted(promised - surface()) == []


@pytest.mark.slow
def test_parts_of_another_package_run_in_the_real_command_and_its_worker(standin, tmp_path):
    model = retyped(standin("llava").path, tmp_path / "model", "llava_next_video")
    photo, video = write_image(tmp_path / "a.jpg", 90, 70), write_video(tmp_path / "a.mp4")
    records = [chat([("image", photo), "q"], "a"), chat([("video", video), "q"], "a")]
    ingest(write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "samples")
    site = install(tmp_path / "site", "released_family", families=FAMILIES)
    result = command(
        *("encode", tmp_path / "samples", "-o", tmp_path / "out", "--model", model, "--strict"),
        *("--template", "vicuna_v1", "--max-frames", 2, "--store", "compact", "--workers", 1),
        env={**os.environ, "PYTHONPATH": os.pathsep.join([site, str(ROOT)])},
    )
    assert result.returncode == 0, result.stderr
    first, _ = read_stored(tmp_path / "out")
    assert first["meta.json"]["media"][0]["encoding"] == "original"

    pack(tmp_path / "out", tmp_path / "shards", seq_len=1024)
    dataset = PackedDataset(tmp_path / "shards")
    batch = Collator(dataset)(dataset[0])
    frames = all_frames(video)[0]
    pictures = [Image.open(photo), Image.fromarray(frames[0]), Image.fromarray(frames[-1])]
    expected = np.stack(
        [picture.resize((64, 64), Image.Resampling.BICUBIC) for picture in pictures]
    )
    assert (batch["input_ids"] == standin("llava").processor.image_token_id).sum() == 9
    found = batch["pixel_values"].permute(0, 2, 3, 1)
    assert any(torch.equal(found.roll(n, 0), torch.from_numpy(expected).float()) for n in (0, 1))


def test_a_family_of_shared_parts_has_its_tiling(standin, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(install(tmp_path / "site", "released_family", families=FAMILIES))
    model = retyped(standin("llava").path, tmp_path / "model", "llava_next")
    record = chat([("image", write_image(tmp_path / "a.png", 200, 100)), "q"], "a")
    (stored,) = read_stored(encoded(tmp_path, [record], str(model)))
    assert stored["media-00000-pixels.npy"].shape == (3, 56, 56, 3)
    assert (stored["input_ids.npy"] == standin("llava").processor.image_token_id).sum() == 48
