"""Choosing and mixing the channels of a recording."""

import numpy as np
import pytest
import soundfile
import soxr

from mmprep.errors import BadSample
from mmprep.media.audio import read_audio
from mmprep.sample import Audio
from tests.support.media import sound, write_sound


def heard(audio):
    return read_audio(audio, 16000, 160000)[0]


def written(path, wave, rate=8000):
    soundfile.write(path, wave, rate)
    return str(path)


def reference(path, **options):
    """Each channel by itself, from libsndfile."""
    wave, rate = soundfile.read(path, dtype="float32", always_2d=True, **options)
    return soxr.resample(wave, rate, 16000).T


@pytest.mark.parametrize("name", ["a.flac", "a.mp3"])  # FFmpeg decodes the clip of an MP3.
def test_a_chosen_channel_is_heard_alone(name, tmp_path):
    path = write_sound(tmp_path / name, 1, 8000, channels=2)
    wave = heard(Audio(path, channel=1, clip=(0, 0.5)))
    np.testing.assert_allclose(wave, reference(path, frames=4000)[1], atol=1e-4)
    with pytest.raises(BadSample, match=r"has 2 channel\(s\), so no channel 2"):
        heard(Audio(path, channel=2))


@pytest.mark.parametrize("name", ["a.wav", "a.mp3"])
def test_channels_that_cancel_are_rejected_unless_one_is_chosen(name, tmp_path):
    path = written(tmp_path / name, sound(1, 8000) * [1, -0.95])
    with pytest.raises(BadSample, match=r"cancel each other.*`channel: 0`"):
        heard(Audio(path, clip=(0, 0.9)))
    assert heard(Audio(path, channel=0)).max() > 0.3
    for gains in [1, -0.5], [1, 0], [0, 0]:
        heard(Audio(written(tmp_path / name, sound(1, 8000) * gains)))


def test_a_file_for_each_channel_is_one_recording(tmp_path):
    wave = sound(1, 8000, channels=3)
    whole = written(tmp_path / "whole.wav", wave)
    files = [Audio(written(tmp_path / f"{n}.wav", wave[:, n])) for n in range(3)]
    expected = reference(whole, start=2000, stop=6000)
    for channel, wanted in (None, expected.mean(axis=0)), (2, expected[2]):
        found = heard(Audio(channels=files, clip=(0.25, 0.75), channel=channel))
        np.testing.assert_allclose(found, wanted, atol=1e-5)
    assert read_audio(Audio(channels=files), 16000, 8000)[1]
    for other, message in [
        (whole, "whole.wav is listed as one channel"),
        (written(tmp_path / "short.wav", wave[:4000, 1]), "end at different times"),
        (written(tmp_path / "inverse.wav", -wave[:, 0]), "cancel each other"),
    ]:
        with pytest.raises(BadSample, match=message):
            heard(Audio(channels=[files[0], Audio(other)]))
