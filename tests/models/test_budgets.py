"""A record's own budgets, and totals that its media share."""

import pickle
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
import torch

from mmprep.encode import media as media_module
from mmprep.sample import Image, Tensor, Video
from tests.support.checkpoints import WHISPER
from tests.support.encoding import (
    load,
    media_inputs,
    refusal,
    run,
    sample,
    shown,
    turn,
    with_settings,
)
from tests.support.media import write_image, write_video


@pytest.fixture(scope="module")
def model(standin):
    return cache(lambda name: load(standin(name).path))


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    return Image(write_image(tmp_path_factory.mktemp("image") / "a.bmp", 640, 480))


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return Video(write_video(tmp_path_factory.mktemp("video") / "a.mp4", 60, size=(256, 192)))


def stored(model, media, **extra):
    """Each item's frames or tiles, height and width."""
    meta = run(sample([*media, "q"], "a", extra=extra), model)[2]
    return [item.members["pixels"].shape[:3] for item in meta.media]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["smolvlm2", "qwen2_vl", "qwen3_vl", "internvl"])
def test_frame_budgets_hold(name, model, video):
    assert stored(model(name), [video])[0][0] > 4
    assert stored(model(name), [video], max_frames=4)[0][0] == 4
    assert stored(model(name), [video], target_fps=2 / 3)[0][0] == 4
    assert [shape[0] for shape in stored(model(name), [video, video], total_frames=4)] == [2, 2]
    extra = {"frame_sampling": "stride", "target_fps": 0.5}
    meta = run(sample([video], "a", extra=extra), model(name))[2]
    assert (meta.media[0].frame_indices, meta.media[0].timestamps) == ([0, 20, 40], [0, 2, 4])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["smolvlm2", "internvl", "onevision"])
def test_tile_budgets_hold(name, model, image):
    assert stored(model(name), [image])[0][0] > 3
    assert stored(model(name), [image], max_tiles=2)[0][0] <= 3
    assert stored(model(name), [image], total_tiles=2)[0][0] <= 3
    assert [shape[0] for shape in stored(model(name), [image] * 3, total_tiles=3)] == [1, 1, 1]


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen3_vl"])
def test_pixel_budgets_hold(name, model, image, video):
    def area(media, **extra):
        return [height * width for _, height, width in stored(model(name), media, **extra)]

    assert 15_000 < area([image], max_pixels=20_000)[0] <= 20_000 < area([image])[0]
    assert 15_000 < area([video], video_max_pixels=20_000)[0] <= 20_000 < area([video])[0]
    assert area([video], video_min_pixels=200_000)[0] >= 200_000
    still, frame = area([image, video], total_pixels=100_000)
    assert 70_000 < still + 6 * frame <= 100_000  # Twelve frames, merged in pairs.


@torch.no_grad()
def test_onevision_finds_the_grid_of_an_image_that_a_budget_shrank(model, image, standin):
    for most in (1, 2, 5, 9, 20):
        item = sample([image, "q"], "a", extra={"max_tiles": most})
        ids, inputs = run(item, model("onevision"))[0], media_inputs(item, model("onevision"))
        assert len(inputs["pixel_values"]) <= most + 1
        # It raises unless its features are as many as the placeholders.
        standin("onevision").model.model(torch.tensor([ids]), **inputs)


def test_a_records_budget_is_counted_or_refused(model, image, video):
    def item(**extra):
        return sample([image, video], "a", extra=extra)

    notes = run(item(max_pixels="9000", max_tiles="many", other=1), model("qwen2_vl"))[3]
    assert notes == {
        "the record's own max_pixels",
        "the record's own max_tiles, which does not apply",
    }
    assert "own budget is wrong: target_fps cannot be 'high'" in refusal(
        item(target_fps="high"), model("qwen2_vl")
    )
    assert stored(model("qwen2_vl"), [image], target_fps=0, max_pixels=784.0) == [(1, 28, 28)]
    assert refusal(item(min_pixels=10**11), model("qwen2_vl")).startswith("too_large")
    assert "as many frames of every video" in refusal(item(max_frames=2), model("onevision"))


def test_a_records_fps_describes_its_video(model, video, tmp_path):
    def kept(videos, **extra):
        _, _, meta, notes = run(sample(videos, "a", extra=extra), model("qwen2_vl"))
        return [item.timestamps for item in meta.media], notes

    plain, _ = kept([video])
    assert kept([video], fps=10) == kept([video], fps="n/a") == (plain, set())
    times, notes = kept([video], fps=1)
    assert (times, "target_fps" in notes.pop()) == (plain, True)
    np.save(tmp_path / "a.npy", np.zeros((16, 28, 28), np.uint8))
    array = Video(str(tmp_path / "a.npy"))
    assert kept([array], fps="20/2")[0] == [[0, 0.5, 1, 1.5]]
    both = kept([array, Video(array.path, clip=(0, 0.2))], fps=[10, 20])[0]
    assert both == [[0, 0.5, 1, 1.5], [0, 0.05, 0.1, 0.15]]


def test_onevision_repeats_frames_so_that_videos_stack(model, image, video):
    inputs = media_inputs(sample([video, Video(frames=[image])], "a"), model("onevision"))
    assert inputs["pixel_values_videos"].shape == (2, 4, 3, 70, 70)


def test_smolvlm_keeps_the_images_beside_a_video(model, image, video):
    def pixels(*media):
        return media_inputs(sample(list(media), "a"), model("smolvlm2"))["pixel_values"]

    alone = [pixels(image), pixels(video), pixels(image)]
    assert torch.equal(pixels(image, video, image), torch.cat(alone, dim=1))


def test_prompts_give_the_real_times_of_a_variable_rate(model, tmp_path):
    times = [0, 100, 200, 300, 7000, 7100, 7200, 7300]
    video = Video(write_video(tmp_path / "a.mp4", 8, times=times, options={"bf": "0"}))
    text = shown(sample([video], "a"), model("qwen3_vl"))
    assert [piece[-3:] for piece in text.split(" seconds>")[:-1]] == ["0.1", "0.2", "7.0", "7.2"]


def test_clips_of_one_file_are_one_reference_and_keep_their_frame_numbers(model, video):
    clips = [Video(video.path, clip=clip) for clip in [(1, 3), (5, 60)]]
    _, _, meta, notes = run(sample(clips, "a"), model("qwen2_vl"))
    assert meta.media[0].ref == meta.media[1].ref
    assert meta.media[0].frame_indices == [10, 16, 23, 29]
    assert np.allclose(meta.media[0].timestamps, [0, 0.6, 1.3, 1.9])
    assert notes == {"clip that ends after its media does"}


def test_a_pair_decodes_its_question_once(model, image, monkeypatch):
    monkeypatch.setattr(media_module, "MAX_SAMPLE_BYTES", 1_500_000)  # One image and a half.
    pair = sample([image], chosen=[turn("assistant", "yes")], rejected=[turn("assistant", "no")])
    assert shown(pair, model("qwen2_vl")).count("<|image_pad|>*391") == 2
    assert "once decoded" in refusal(sample([image, Image(image.path)], "a"), model("qwen2_vl"))


def test_parts_for_generating_media_are_refused(model, image):
    for part in (Tensor("a.pt"), Image(image.path, purpose="reference")):
        assert "for generating media" in refusal(sample([part], "a"), model("qwen2_vl"))
        as_video = with_settings(model("qwen2_vl"), image_as_video=2)
        assert "for generating media" in refusal(sample([part], "a"), as_video)


def test_flags_hold_when_a_record_names_another_sampling(standin, video):
    limited = load(standin("llava").path, preset="vila", max_frames=3, max_tiles=5)
    assert stored(limited, [video], frame_sampling="stride")[0][0] == 3
    effective = limited.info.processor
    assert (effective["image"]["max_tiles"], effective["video"]["max_frames"]) == (5, 3)


@pytest.mark.long
def test_workers_need_no_transformers(model, image, video, standin):
    preset = load(standin("llava").path, preset="vila", audio_tower=WHISPER)
    models = [preset, *map(model, ["smolvlm2", "qwen3_vl"])]
    script = (
        "import pickle, sys; sys.modules['transformers'] = None\n"
        "from mmprep.encode.parts import encode_sample\n"
        "sample, models = pickle.load(sys.stdin.buffer)\n"
        "for model in models: encode_sample(sample, model, set())"
    )
    data = pickle.dumps((sample([image, video], "a"), models))
    subprocess.run([sys.executable, "-c", script], input=data, check=True)
