from pathlib import Path

import librosa
import numpy as np
import pytest
import soundfile

from mmprep.errors import BadSample
from mmprep.media.audio import read_audio
from tests.support.media import (
    cut,
    sound,
    write_compressed_sound,
    write_image,
    write_sound,
    write_video,
)
from tests.support.pipeline import DATA, needs_data


def read(path):
    wave, was_cut = read_audio(str(path), 16000, 16000 * 600)
    assert not was_cut
    return wave


def reason(path):
    with pytest.raises(BadSample) as caught:
        read(path)
    assert str(path) in caught.value.message
    return caught.value.reason


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "rate", "channels"),
    [
        ("a.wav", 16000, 1),
        ("a.wav", 8000, 1),
        ("a.wav", 22050, 8),
        ("a.flac", 44100, 2),
        ("a.ogg", 48000, 2),
        ("a.aiff", 11025, 3),
        ("a.mp3", 44100, 2),
    ],
)
def test_sound_equals_librosa(name, rate, channels, tmp_path):
    path = write_sound(tmp_path / name, 1.2345, rate, channels)
    np.testing.assert_allclose(read(path), librosa.load(path, sr=16000)[0], atol=1e-5, rtol=0)


@pytest.mark.slow
@needs_data
def test_real_sounds_equal_librosa():
    suffixes = (".wav", ".flac", ".mp3", ".opus", ".sph")
    paths = [path for path in DATA.rglob("*") if path.suffix in suffixes]
    assert len(paths) > 15
    for path in paths:
        np.testing.assert_allclose(read(path), librosa.load(path, sr=16000)[0], atol=1e-5, rtol=0)


@pytest.mark.parametrize(("name", "codec"), [("a.m4a", "aac"), ("a.webm", "libopus")])
def test_other_containers_are_decoded(name, codec, tmp_path):
    wave = read(write_compressed_sound(tmp_path / name, codec))
    assert len(wave) == pytest.approx(32000, abs=400)
    assert np.corrcoef(wave[:30000], sound(2.0)[:30000, 0])[0, 1] > 0.98


def test_files_that_libsndfile_shortens_are_read_whole(tmp_path):
    one = tmp_path / "one.mp3"
    write_compressed_sound(one, "libmp3lame")
    (tmp_path / "two.mp3").write_bytes(one.read_bytes() * 2)
    assert len(read(tmp_path / "two.mp3")) == pytest.approx(64000, abs=1600)

    links = [tmp_path / "2.ogg", tmp_path / "3.ogg"]
    for link in links:
        write_sound(link, int(link.stem))
    (tmp_path / "chain.ogg").write_bytes(b"".join(link.read_bytes() for link in links))
    assert len(read(tmp_path / "chain.ogg")) == pytest.approx(80000, abs=1600)

    piped = tmp_path / "piped.wav"
    expected = read(write_sound(piped))
    data = piped.read_bytes()
    size_at = data.index(b"data") + 4
    for size in (bytes(4), b"\xff" * 4):
        piped.write_bytes(data[:size_at] + size + data[size_at + 4 :])
        assert np.array_equal(read(piped), expected)


def test_a_long_sound_is_cut_as_if_it_had_been_read_whole(tmp_path):
    path = write_sound(tmp_path / "a.flac", 5, rate=44100)
    wave, was_cut = read_audio(path, 16000, 32000)
    assert was_cut
    np.testing.assert_allclose(wave, librosa.load(path, sr=16000)[0][:32000], atol=1e-6)


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.mp3", "a.aiff", "a.au", "a.nist", "a.rf64"])
def test_a_truncated_sound_is_rejected(name, tmp_path):
    path = write_sound(tmp_path / name, 4)
    assert len(read(path)) == 64000
    assert reason(cut(path)) in ("truncated_media", "bad_media")


def test_files_without_usable_samples_are_rejected(tmp_path):
    soundfile.write(tmp_path / "header.wav", np.zeros(0), 16000)
    soundfile.write(tmp_path / "nan.wav", np.array([0, np.nan] * 999), 16000, subtype="FLOAT")
    (tmp_path / "page.wav").write_text("<html>Not found</html>")
    write_image(tmp_path / "photo.mp3", format="JPEG")
    write_video(tmp_path / "silent.mp4")
    for path in tmp_path.iterdir():
        assert reason(path) == "bad_media"


def test_files_that_state_no_length_are_read_whole(tmp_path):
    mp3 = tmp_path / "a.mp3"
    varying = np.concatenate([sound(1), np.zeros((48000, 1), np.float32)])
    soundfile.write(mp3, varying, 16000, bitrate_mode="VARIABLE", compression_level=0.2)
    mp3.write_bytes(mp3.read_bytes().replace(b"Xing", bytes(4), 1))
    assert len(read(mp3)) == pytest.approx(64000, abs=3000)

    flac = tmp_path / "a.flac"
    expected, data = read(write_sound(flac)), bytearray(flac.read_bytes())
    data[22:26] = bytes(4)  # As when it is written to a pipe: no count of samples.
    flac.write_bytes(data)
    assert np.array_equal(read(flac), expected)


def test_a_sound_that_changes_its_channels_is_averaged_throughout(tmp_path):
    halves = [write_sound(tmp_path / f"{n}.mp3", 5, channels=n) for n in (1, 2)]
    with open(tmp_path / "both.mp3", "wb") as both:
        both.writelines(Path(half).read_bytes() for half in halves)
    wave, (first, second) = (
        read(tmp_path / "both.mp3"),
        (librosa.load(h, sr=None)[0] for h in halves),
    )
    np.testing.assert_allclose(wave[: len(first)], first, atol=1e-5)
    # The second's own delay and padding stay in, as they do in a player.
    lag = np.argmax(np.correlate(wave[len(first) : len(first) + 12000], second[:8000]))
    np.testing.assert_allclose(wave[len(first) + lag :][: len(second)], second, atol=1e-4)


@pytest.mark.parametrize("seconds", [4, 1])
def test_an_mp3_with_a_hole_is_never_read_as_whole(seconds, tmp_path):
    path = Path(write_sound(tmp_path / "a.mp3", 4, rate=44100))
    data = bytearray(path.read_bytes())
    data[len(data) // 8 : len(data) // 4] = bytes(len(data) // 4 - len(data) // 8)
    path.write_bytes(data)
    with pytest.raises(BadSample):
        read_audio(str(path), 16000, 16000 * seconds)
