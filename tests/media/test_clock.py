"""A container's picture and sound share one clock. Each film's content tells its own time."""

import numpy as np
import pytest

from mmprep.errors import BadSample
from mmprep.media.audio import read_audio, sound_track
from mmprep.media.video import read_frames
from mmprep.sample import Audio, Video
from tests.support.media import sound, write_film, write_video

RATE = 16000
WAVE = sound(4)[:, 0]


def heard(audio):
    return read_audio(audio, RATE, 10 * RATE)[0]


def stretch(start, end, *silences):
    wave = WAVE.copy()
    for first, last in silences:
        wave[round(first * RATE) : round(last * RATE)] = 0
    return wave[round(start * RATE) : round(end * RATE)]


def time_of(wave):
    """Where in the film's sound it is nearest to."""
    energies = np.convolve(WAVE**2, np.ones(4000, np.float32), "valid")
    return (energies - 2 * np.correlate(WAVE, wave[:4000])).argmin() / RATE


def seen(video):
    """The numbers that the frames show, and their timeline."""
    clip = read_frames(video, lambda t: list(range(len(t))), lambda frames, _: list(frames))
    return [round(frame.mean() / 6) for frame in clip.pixels], clip.timeline


@pytest.mark.parametrize(
    ("name", "codecs"),
    [
        ("a.mkv", ("libx264", "aac")),
        ("a.webm", ("libvpx", "libopus")),
        ("a.mp4", ("libx264", "aac")),
        ("a.ts", ("libx264", "aac")),
        ("a.flv", ("libx264", "aac")),
        ("a.mpg", ("mpeg2video", "mp2")),
    ],
)
@pytest.mark.parametrize(("picture_at", "sound_at"), [(0, 0), (0, 1), (1, 0)])
def test_a_clip_shows_and_plays_the_same_moment(name, codecs, picture_at, sound_at, tmp_path):
    path = write_film(tmp_path / name, codecs, picture_at, [(sound_at, 4)])
    frames, timeline = seen(Video(path, clip=(1.5, 3)))
    # Where the sound comes first, a container that states no codec delay starts with that delay.
    assert frames[0] in (14, 15) if picture_at else frames == list(range(15, 30))
    wave = heard(sound_track(Video(path, clip=(1.5, 3)), timeline))
    assert time_of(wave) == pytest.approx(frames[0] / 10, abs=0.003)
    wave = heard(Audio(path, clip=(1.5, 3)))
    assert len(wave) == 1.5 * RATE
    assert time_of(wave) == pytest.approx(1.5, abs=0.07 if picture_at else 0.003)


def test_a_track_is_silent_before_it_starts_and_in_its_gaps(tmp_path):
    path = write_film(tmp_path / "a.mkv", sound_at=[(1, 2), (2.5, 4)])
    for clip in [(0.5, 3), (0.2, 0.8), (2.1, 2.4), (3, 4)]:
        expected = stretch(*clip, (0, 1), (2, 2.5))
        np.testing.assert_allclose(heard(Audio(path, clip=clip)), expected, atol=1e-4)
    whole = heard(sound_track(Video(path), seen(Video(path))[1]))
    np.testing.assert_allclose(whole, stretch(0, 4, (0, 1), (2, 2.5)), atol=1e-4)
    assert len(heard(Audio(path))) == 2.5 * RATE  # Without a clip, only its samples, as librosa's.


def test_a_sound_without_a_picture_starts_with_its_first_sample(tmp_path):
    path = write_film(tmp_path / "a.mkv", (None, "pcm_s16le"), sound_at=[(1, 2), (2.5, 4)])
    np.testing.assert_allclose(heard(Audio(path, clip=(2, 3))), stretch(3, 4), atol=1e-4)


def test_a_track_starts_with_the_frame_that_a_clip_starts_in(tmp_path):
    video = Video(write_film(tmp_path / "a.mkv"), clip=(1.27, 2))
    frames, timeline = seen(video)
    assert frames[0] == 12
    np.testing.assert_allclose(heard(sound_track(video, timeline)), stretch(1.2, 2), atol=1e-4)
    mute = Video(write_video(tmp_path / "mute.mp4", 2))
    assert sound_track(mute, seen(mute)[1]) is None


def test_a_clip_before_the_picture_is_rejected(tmp_path):
    path = write_film(tmp_path / "a.mkv", picture_at=2)
    assert seen(Video(path, clip=(0.5, 2.2)))[0] == [20, 21]
    assert seen(Video(path, clip=(3.8, None)))[0] == [38, 39]
    with pytest.raises(BadSample, match=r"a\.mkv starts at 2\.00 s, after its clip ends"):
        seen(Video(path, clip=(0.5, 1.5)))
