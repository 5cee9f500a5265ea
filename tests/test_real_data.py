"""Published annotations and media, through all three stages, against the processors."""

import json

import pytest

from tests.support.pipeline import DATA, command, encode, ingest, needs_data, pack, rejects
from tests.support.reference import assert_parity

pytestmark = [needs_data, pytest.mark.long]

ROOTS = ["llama-factory", "qwen-vl", "qwen-vl/demo/videos", "scienceqa-llava/images"]
IMAGES = [
    "llama-factory/mllm_demo.json",
    "qwen-vl/demo/single_images.json",
    "scienceqa-llava/llava_test_CQM-A.json",
]
VIDEOS = ["llama-factory/mllm_video_demo.json", "qwen-vl/demo/video.json"]
SOUNDS = ["llama-factory/mllm_audio_demo.json"]
MISSING = ["v_7bUu05RIksU.mp4"]


@pytest.mark.parametrize(
    ("name", "files", "kept", "missing", "budgets"),
    [
        ("idefics3", IMAGES, 22, [], {}),
        ("qwen2_5_vl", IMAGES + VIDEOS, 27, MISSING, {"max_frames": 16}),
        ("llava", IMAGES, 22, [], {}),
        ("smolvlm2", VIDEOS, 5, MISSING, {"max_frames": 3}),
        ("qwen2_vl", IMAGES[:1] + VIDEOS[:1], 9, [], {"max_frames": 4}),
        ("qwen3_vl", IMAGES + VIDEOS, 27, MISSING, {"max_frames": 15}),
        ("internvl", IMAGES + VIDEOS, 27, MISSING, {}),
        ("onevision", IMAGES + VIDEOS, 27, MISSING, {}),
        ("flamingo", SOUNDS, 3, [], {}),
        ("qwen2_audio", SOUNDS, 3, [], {}),
    ],
)
def test_real_conversations_match_the_processor(
    name, files, kept, missing, budgets, standin, tmp_path
):
    roots = [str(DATA / root) for root in ROOTS]
    ingest([DATA / file for file in files], tmp_path / "samples", media_root=roots)
    found = rejects(tmp_path / "samples")
    assert len(found) == len(missing)
    assert all(file in reject["message"] for file, reject in zip(missing, found, strict=True))

    encode(tmp_path / "samples", tmp_path / "encoded", model=standin(name).path, **budgets)
    assert pack(tmp_path / "encoded", tmp_path / "shards", seq_len=4096).counts.kept == kept
    lines = command("inspect", tmp_path / "samples", "--jsonl").stdout.splitlines()
    assert_parity(standin(name), tmp_path / "shards", list(map(json.loads, lines)), budgets)
