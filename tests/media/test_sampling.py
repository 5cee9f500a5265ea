"""Frame sampling: worked examples, and the transformers processors."""

import math
import random
from fractions import Fraction

import pytest
import transformers as tf
from transformers.video_utils import VideoMetadata

from mmprep.media.video.sampling import FrameRule, target_rate
from mmprep.media.video.timeline import Timeline


def choose(method, frames, rate, seed=0, timeline=None, **budgets):
    timeline = Timeline(list(range(frames)), 1 / Fraction(rate), rate, **timeline or {})
    return FrameRule.of(method, **budgets).choose(timeline, random.Random(seed))


FOUR = {"min_frames": 4, "max_frames": 4}


@pytest.mark.parametrize(
    ("method", "frames", "rate", "budgets", "expected"),
    [
        ("uniform", 100, 30, {}, [0, 14, 28, 42, 56, 70, 84, 99]),
        ("uniform", 10, 30, {"max_frames": 4}, [0, 3, 6, 9]),
        ("uniform", 3, 30, {}, [0, 1, 2]),
        ("uniform", 90, 30, {"fps": 2}, [0, 17, 35, 53, 71, 89]),
        ("uniform", 20, 30, {"fps": 2}, [0, 19]),
        ("stride", 100, 29.97, {}, [0, 30, 60, 90]),
        ("stride", 50, 25, {"fps": 2}, [0, 12, 24, 36, 48]),
        ("stride", 3, 0.3, {}, [0, 1, 2]),
        ("middles", 100, 30, FOUR, [12, 37, 62, 87]),
        ("middles", 3, 30, FOUR, [0, 1, 2, 2]),
        ("segments", 3, 30, FOUR, [0, 1, 2, 2]),
        ("periods", 100, 30, {}, [15, 45, 75]),
        ("periods", 100, 25, {"fps": 0.5}, [25, 75]),
        ("periods", 9, 30, {}, [4]),
        ("target-rate", 10, 60, {}, [0, 3, 6, 9]),
        ("qwen", 90, 30, {"group": 2}, [0, 18, 36, 53, 71, 89]),
        ("qwen", 10, 30, {"group": 2}, [0, 3, 6, 9]),
        ("onevision", 3, 30, {"max_frames": 6}, [0, 0, 1, 1, 2, 2]),
    ],
)
def test_worked_examples(method, frames, rate, budgets, expected):
    assert choose(method, frames, rate, **budgets) == expected


@pytest.mark.parametrize(
    ("frames", "head", "last"), [(250, [0, 2, 5, 7], 247), (150, [0, 1, 3, 4], 148)]
)
def test_strides_are_thinned_to_the_budget(frames, head, last):
    indices = choose("stride", frames, 1, max_frames=100)
    assert (len(indices), indices[:4], indices[-1]) == (100, head, last)


def test_target_rates():
    rates = [60, 29.97, 23.976, 24, math.nan]
    assert [target_rate(r, 24) for r in rates] == [(20, 3), (14, 2), (23.976, 1), (24, 1), (0, 1)]


def test_random_segments_reach_every_frame_and_every_count():
    assert {i for seed in range(60) for i in choose("segments", 12, 30, seed, **FOUR)} == {
        *range(12)
    }
    assert {len(choose("segments", 99, 30, seed)) for seed in range(99)} == {*range(4, 13)}


def test_frames_that_are_sampled_already_are_all_kept():
    unknown, known = {"listed": True, "assumed": True}, {"listed": True}
    assert choose("stride", 5, 2, timeline=unknown) == [0, 1, 2, 3, 4]
    assert choose("qwen", 5, 1, timeline=known, group=2) == [0, 1, 2, 3, 4]
    assert choose("qwen", 90, 30, timeline=known, group=2) == [0, 18, 36, 53, 71, 89]
    assert choose("uniform", 5, 2, timeline=unknown, fps=1, max_frames=3) == [0, 2, 4]


@pytest.mark.parametrize(
    ("method", "processor", "options"),
    [
        ("qwen3", "Qwen3VLVideoProcessor", {}),
        ("smolvlm", "SmolVLMVideoProcessor", {"num_frames": 64, "fps": 1}),
        ("internvl", "InternVLVideoProcessor", {"num_frames": 8}),
        ("onevision", "LlavaOnevisionVideoProcessor", {"num_frames": 32}),
    ],
)
def test_families_sample_as_their_processors_do(method, processor, options):
    draw, processor = random.Random(0), getattr(tf, processor)()
    for _ in range(300):
        frames, rate = round(2 ** draw.uniform(5, 14)), draw.choice([3, 12.5, 25, 29.97, 60])
        metadata = VideoMetadata(frames, fps=rate, duration=frames / rate)
        assert choose(method, frames, rate) == processor.sample_frames(metadata, **options).tolist()


def test_ten_minutes_are_thinned_to_qwens_cap():
    indices = choose("qwen", 18000, 30, group=2)
    assert (len(indices), indices[:3], indices[-1]) == (768, [0, 23, 47], 17999)
