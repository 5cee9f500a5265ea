"""`--snap-frames` moves frames to key frames, by no more than it is told, and says where to."""

import pytest

from mmprep.encode.sample import encode_sample
from mmprep.sample import Video
from tests.support.encoding import array, load, sample, shown, with_settings
from tests.support.media import all_frames, write_video

KEYS_EVERY_2_S = {"x264-params": "keyint=20:min-keyint=20:scenecut=0"}
NOTE = "video with frames moved to key frames by --snap-frames"


@pytest.fixture(scope="module")
def model(standin):
    pixels = {"video_min_pixels": 56 * 84, "video_max_pixels": 56 * 84}
    return load(standin("qwen2_5_vl").path, frame_sampling="uniform", max_frames=4, **pixels)


@pytest.fixture(scope="module")
def film(tmp_path_factory):
    path = tmp_path_factory.mktemp("film") / "a.mp4"
    return str(write_video(path, 100, 10, (84, 56), options=KEYS_EVERY_2_S))


@pytest.mark.parametrize(
    ("settings", "clip", "expected"),
    [
        ({}, None, [0, 33, 66, 99]),
        ({"snap_frames": 0.59}, None, [0, 33, 66, 99]),
        ({"snap_frames": 0.65}, None, [0, 33, 60, 99]),
        ({"snap_frames": 0.75}, None, [0, 40, 60, 99]),
        # The last is 19 frames from a key frame, which is over half the way to its neighbour.
        ({"snap_frames": 60}, None, [0, 40, 60, 99]),
        ({"snap_frames": 60, "max_frames": 2}, None, [0, 80]),
        ({"snap_frames": 60, "max_frames": 2}, (2.1, 6), [21, 59]),
        ({"snap_frames": 60, "max_frames": 2}, (1.5, 6.5), [20, 60]),
    ],
)
def test_the_stored_frames_are_the_recorded_ones(settings, clip, expected, model, film):
    budget = {"max_frames": settings.get("max_frames", 4)}
    item, notes = sample([Video(film, clip=clip), "?"], "!", extra=budget), set()
    own = with_settings(model, snap_frames=settings.get("snap_frames"))
    (document,) = encode_sample(item, own, notes)
    (video,), first = document.meta.media, round(10 * clip[0]) if clip else 0
    assert video.frame_indices == expected
    assert video.timestamps == pytest.approx([(number - first) / 10 for number in expected])
    every, _ = all_frames(film)
    assert array(document.tensors[0]).tolist() == [every[number].tolist() for number in expected]
    assert (NOTE in notes) == (expected not in ([0, 33, 66, 99], [21, 59]))


def test_a_prompt_prints_the_true_times(standin, film):
    model = load(standin("qwen3_vl").path, frame_sampling="uniform", max_frames=2)
    item = sample([Video(film), "?"], "!")
    assert "<5.0 seconds>" in shown(item, model)
    assert "<4.0 seconds>" in shown(item, with_settings(model, snap_frames=2))
