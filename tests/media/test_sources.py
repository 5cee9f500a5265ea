"""Every way in which a sample can name media: ranges, archives, clips, lists, folders, arrays."""

import tarfile
import tracemalloc
from fractions import Fraction

import av
import kaldiio
import librosa
import numpy as np
import PIL.Image
import pytest
import soundfile

from mmprep.errors import BadSample
from mmprep.format.layouts import Normalisation
from mmprep.media import faults
from mmprep.media.audio import read_audio
from mmprep.media.audio.decode import peak_normalised
from mmprep.media.image import read_image
from mmprep.media.video import image_as_video
from mmprep.media.video.sampling import FrameRule
from mmprep.models.model import Context
from mmprep.models.parts.frames import Frames
from mmprep.models.parts.markup import Markup
from mmprep.models.parts.squares import Square
from mmprep.models.parts.tiles import TiledVideo, tiles_for
from mmprep.sample import Audio, Image, Video
from tests.support.decoding import decode
from tests.support.media import (
    all_frames,
    cut,
    picture,
    write_compressed_sound,
    write_image,
    write_sound,
    write_video,
)
from tests.support.pipeline import DATA, needs_data


def frames(video, indices=None, decoder="av"):
    def choose(timeline):
        return list(range(len(timeline))) if indices is None else indices

    return decode(video, choose, decoder)


def wave(audio):
    return read_audio(audio, 16000, 16000 * 60)[0]


def refusal(read, media):
    with pytest.raises(BadSample) as caught:
        read(media)
    return f"{caught.value.reason}: {caught.value.message}"


def test_a_range_of_a_tar_reads_as_the_file_does(tmp_path):
    np.save(tmp_path / "a.npy", all_frames(write_video(tmp_path / "a.mp4"))[0])
    files = [
        (Image, read_image, write_image(tmp_path / "a.jpg")),
        (Video, lambda video: frames(video).pixels, tmp_path / "a.mp4"),
        (Video, lambda video: frames(video).pixels, tmp_path / "a.npy"),
        (Audio, wave, write_sound(tmp_path / "a.flac")),
        (Audio, wave, write_compressed_sound(tmp_path / "a.m4a", "aac")),
        (Audio, wave, write_compressed_sound(tmp_path / "a.webm", "libopus")),
        (Audio, wave, write_compressed_sound(tmp_path / "a.mp3", "libmp3lame")),
    ]
    with tarfile.open(tmp_path / "all.tar", "w") as tar:
        for number, (_, _, path) in enumerate(files):
            tar.add(path, str(number))
    with tarfile.open(tmp_path / "all.tar") as tar:
        for member, (kind, read, path) in zip(tar, files, strict=True):
            inside = kind(str(tmp_path / "all.tar"), member.offset_data, member.size)
            assert np.array_equal(read(inside), read(kind(str(path)))), path


def test_kaldi_integers_are_scaled_and_resampled_as_the_wav_is(tmp_path):
    paths = {name: write_sound(tmp_path / f"{name}.wav", 1, 8000, seed=ord(name)) for name in "ab"}
    entries = {name: (8000, soundfile.read(path, dtype="int16")[0]) for name, path in paths.items()}
    kaldiio.save_ark(str(tmp_path / "wav.ark"), entries, scp=str(tmp_path / "wav.scp"))
    for line in (tmp_path / "wav.scp").read_text().splitlines():
        ark, offset = line[2:].split(":")
        expected = librosa.load(paths[line[0]], sr=16000)[0]
        np.testing.assert_allclose(wave(Audio(ark, int(offset))), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.mp3"])
@pytest.mark.parametrize("clip", [(0.5, 1.75), (2.25, None), (0, 0.5), (2.5, 99)])
def test_a_clip_of_sound_equals_librosa(name, clip, tmp_path):
    path = write_sound(tmp_path / name, 3, 44100, 2)
    whole = librosa.load(path, sr=None)[0]
    piece = whole[int(clip[0] * 44100) :][: int(((clip[1] or 9) - clip[0]) * 44100)]
    expected = librosa.resample(piece, orig_sr=44100, target_sr=16000)
    np.testing.assert_allclose(wave(Audio(path, clip=clip)), expected, atol=1e-5, rtol=0)


def test_peak_normalising_only_scales():
    assert peak_normalised(np.array([0, 0.1, 0.2], np.float32)).tolist() == [0, 0.5, 1]
    assert peak_normalised(np.zeros(2, np.float32)).tolist() == [0, 0]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
@pytest.mark.parametrize(
    ("clip", "shown"), [((1, 2), (10, 20)), ((0.55, 0.71), (5, 8)), ((3.5, None), (35, 40))]
)
def test_a_clip_holds_the_frames_shown_during_it(name, clip, shown, tmp_path):
    path = write_video(tmp_path / name, options={"g": "12"})
    read = frames(Video(path, clip=clip))
    assert np.array_equal(read.pixels, all_frames(path)[0][slice(*shown)])
    assert (read.timeline.first, read.timeline.fps, read.timeline.seconds(1)) == (shown[0], 10, 0.1)


def test_a_clip_that_holds_nothing_is_rejected(tmp_path):
    video, sound = write_video(tmp_path / "a.mp4"), write_sound(tmp_path / "a.wav")
    for clip, words in [((4, 5), "ends before"), ((2, 1), "start < end"), ((-1, 1), "0 <= start")]:
        assert words in refusal(frames, Video(video, clip=clip))
        assert words in refusal(wave, Audio(sound, clip=clip))
    still = [Image(write_image(tmp_path / "a.png"))]
    assert "give its `fps`" in refusal(frames, Video(frames=still, clip=(0, 1)))


def test_lists_folders_and_arrays_are_videos(tmp_path):
    expected = np.stack([picture(32, 24, seed) for seed in range(11)])
    (tmp_path / "frames").mkdir()
    images = [Image(write_image(tmp_path / "frames" / f"{i}.png", 32, 24, i)) for i in range(11)]
    for stray in (".DS_Store", "meta.json"):
        (tmp_path / "frames" / stray).write_text("{}")
    np.save(tmp_path / "a.npy", expected)
    paths = [{"path": str(tmp_path / name)} for name in ("frames", "a.npy")]
    for fields in [{"frames": images}, *paths]:
        assert np.array_equal(frames(Video(**fields)).pixels, expected)
        clip = frames(Video(**fields, fps=5, clip=(1, None)), [0, 2, 2])
        assert np.array_equal(clip.pixels, expected[[5, 7, 7]])
        assert clip.timeline.seconds(2) == 0.4
    assert np.array_equal(frames(image_as_video(images[3], 16)).pixels, expected[[3] * 16])


def test_arrays_and_folders_that_are_no_videos_are_rejected(tmp_path):
    path = str(tmp_path / "a.npy")
    for array in [np.zeros((2, 3, 8, 8), "u1"), np.zeros((2, 8, 8, 3)), np.array([{}])]:
        np.save(path, array)
        assert "uint8 [frames, height, width, 3]" in refusal(frames, Video(path))
    np.save(path, np.zeros((9, 8, 8, 3), "u1"))
    assert refusal(frames, Video(cut(path))).startswith("truncated_media")
    (tmp_path / "empty").mkdir()
    assert "holds no frames" in refusal(frames, Video(str(tmp_path / "empty")))


def test_a_transparent_gif_is_shown_on_white(tmp_path):
    stills = [PIL.Image.new("RGBA", (8, 8), (0, 0, 0, 0)) for _ in range(3)]
    for number, still in enumerate(stills):
        still.putpixel((number, 0), (200, 0, 0, 255))
    options = {"save_all": True, "append_images": stills[1:], "disposal": 2}
    stills[0].save(tmp_path / "a.gif", duration=[100, 300, 100], **options)
    clip = frames(str(tmp_path / "a.gif"))
    assert clip.pixels[2, 0, :3].tolist() == [[255] * 3, [255] * 3, [200, 0, 0]]
    assert clip.timeline.seconds(2) == 0.4


def remux(source, target, change):
    with av.open(source) as old, av.open(str(target), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        change(stream)
        for packet in (packet for packet in old.demux(video=0) if packet.size):
            packet.stream = stream
            new.mux(packet)
    return str(target)


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirror", [False, True])
def test_all_eight_orientations_come_out_as_shown(degrees, mirror, tmp_path):
    plain = write_video(tmp_path / "a.mp4", frames=2)
    path = remux(plain, tmp_path / "b.mp4", lambda s: s.set_display_rotation(degrees, hflip=mirror))
    turned = np.rot90(all_frames(plain)[0], degrees // 90, axes=(1, 2))
    assert np.array_equal(frames(path).pixels, turned[:, :, ::-1] if mirror else turned)


def test_wide_pixels_are_stretched_before_the_turn(tmp_path):
    path = write_video(tmp_path / "a.mp4", 2, rotation=90, aspect=Fraction(4, 3))
    assert frames(path).source_size == (128, 64)


def test_a_change_of_size_in_mid_stream_is_scaled_away(tmp_path):
    halves = [
        write_video(tmp_path / f"{first}.ts", 10, size=size, first_pts=first, options={"bf": "0"})
        for first, size in [(0, (96, 64)), (10, (48, 32))]
    ]
    with open(halves[0], "ab") as joined, open(halves[1], "rb") as second:
        joined.write(second.read())
    pixels = frames(halves[0]).pixels
    assert pixels.shape == (20, 64, 96, 3)
    expected = PIL.Image.fromarray(all_frames(halves[1])[0][-1]).resize((96, 64))
    assert np.abs(pixels[-1] - np.array(expected, int)).mean() < 1


def test_memory_follows_the_frames_kept_of_an_hour(tmp_path):
    options = {"preset": "ultrafast", "g": "60"}
    path = write_video(tmp_path / "a.mp4", 3600, fps=1, options=options)
    tracemalloc.start()
    clip = frames(path, [0, 1800, 3599])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert clip.timeline.duration == 3600
    assert peak < 0.05 * 3600 * clip.pixels[0].nbytes


def test_limits_are_checked_before_anything_is_allocated(tmp_path, monkeypatch):
    long = write_video(tmp_path / "long.mkv", 3, times=[0, 40, 13 * 3_600_000], options={"bf": "0"})
    assert "12 hours" in refusal(frames, Video(long))
    for shape in [(1, 20_000, 20_000, 3), (4_000_000, 8, 8, 3)]:
        with open(tmp_path / "a.npy", "wb") as file:
            header = {"descr": "|u1", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
        assert refusal(frames, Video(str(tmp_path / "a.npy"))).startswith("too_large")
    square = Square(9000, 14, Normalisation(1, (0, 0, 0), (1, 1, 1)), "bicubic")
    markup, forty = Markup("<video>"), Frames(FrameRule.of("uniform", max_frames=40))
    huge = TiledVideo(
        markup.placeholder(), tiles_for(square, 1), squares=(square,), markup=markup, frames=forty
    )
    path = write_video(tmp_path / "a.mp4")
    assert "40 picture(s) of 9000x9000" in refusal(lambda v: huge.encode(Video(v), Context()), path)
    monkeypatch.setattr(faults, "MAX_SOUND_SAMPLES", 9000)
    for name in ("a.wav", "a.mp3"):
        assert refusal(wave, write_sound(tmp_path / name)).startswith("too_large")


def test_decord_gives_the_same_frames_or_refuses(tmp_path):
    pytest.importorskip("decord")
    groups = "keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0"
    path = write_video(tmp_path / "a.mp4", options={"x264-params": groups})
    wanted = [0, 11, 11, 13, 39]
    assert np.array_equal(frames(path, wanted, "decord").pixels, all_frames(path)[0][wanted])
    for name, options, words in [
        ("b.mp4", {"first_pts": -7}, "edit list"),
        ("c.mp4", {"options": {"x264-params": groups + ":open-gop=1"}}, "open groups"),
        ("d.mp4", {"rotation": 90}, "turned"),
        ("e.ts", {}, "not H.264 in MP4"),
        ("f.avi", {}, "not H.264 in MP4"),
        ("g.gif", {"codec": "gif"}, "not H.264 in MP4"),
    ]:
        path = write_video(tmp_path / name, **options)
        assert words in refusal(lambda video: frames(video, [0], "decord"), path)


@pytest.mark.slow
@needs_data
@pytest.mark.long
def test_decord_agrees_with_av_on_the_real_videos_that_it_takes():
    pytest.importorskip("decord")
    taken = 0

    def three(timeline):
        return [0, len(timeline) // 2, len(timeline) - 1]

    for path in sorted(map(str, DATA.rglob("*.mp4"))):
        try:
            theirs = decode(path, three, "decord")
        except BadSample as error:
            assert error.reason == "unsupported_media", path
            continue
        assert np.array_equal(theirs.pixels, decode(path, three).pixels), path
        taken += 1
    assert taken >= 4
