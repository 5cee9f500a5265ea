import random

import av
import numpy as np
import pytest

from mmprep.errors import BadSample
from mmprep.media.video import coded
from tests.support.decoding import decode
from tests.support.media import all_frames, cut, write_image, write_sound, write_video
from tests.support.pipeline import DATA, needs_data

GROUPS = {"x264-params": "keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0"}
OPEN = {"x264-params": GROUPS["x264-params"] + ":open-gop=1"}
HEVC = {"x265-params": "keyint=12:min-keyint=12:scenecut=0:log-level=none:pools=none"}
FILES = {
    "closed.mp4": {"options": GROUPS},
    "open.mp4": {"options": OPEN},
    "edit-list.mp4": {"options": GROUPS, "first_pts": -7},
    "fast-start.mp4": {"options": GROUPS, "container_options": {"movflags": "faststart"}},
    "fragments.mp4": {"options": GROUPS, "container_options": {"movflags": "frag_keyframe"}},
    "hevc.mp4": {"codec": "libx265", "options": HEVC},
    "mpeg4.mp4": {"codec": "mpeg4", "options": {"bf": "2", "g": "12"}},
    "open.mkv": {"options": OPEN},
    "vp9.webm": {"codec": "libvpx-vp9", "options": {"g": "12"}},
    "live.webm": {"codec": "libvpx", "container_options": {"live": "1"}},
    "open.ts": {"options": OPEN},
    "b-frames.avi": {"options": GROUPS},
    "h264.flv": {"options": GROUPS},
    "mpeg2.mpg": {"codec": "mpeg2video", "fps": 25, "options": {"bf": "2"}},
    "moving.gif": {"codec": "gif"},
}


def read(path, choose=lambda count: list(range(count))):
    return decode(str(path), lambda timeline: choose(len(timeline)))


def assert_as_sequential(path, trials=6):
    frames, times = all_frames(path)
    draw = random.Random(0)
    for trial in range(trials):
        wanted = sorted(draw.sample(range(len(frames)), min(1 + 3 * trial, len(frames))))
        clip = read(path, lambda count, wanted=wanted: [i for i in wanted if i < count] or [0])
        assert len(clip.timeline) == len(frames)
        assert np.array_equal(clip.pixels, frames[wanted])
    return clip, times


def reason(path):
    with pytest.raises(BadSample) as caught:
        read(path, lambda count: [0, count - 1])
    assert str(path) in caught.value.message
    return caught.value.reason


@pytest.mark.parametrize("name", FILES)
def test_frames_equal_a_sequential_decode(name, tmp_path):
    clip, _ = assert_as_sequential(write_video(tmp_path / name, frames=50, **FILES[name]))
    assert len(clip.timeline) == (43 if name == "edit-list.mp4" else 50)
    assert clip.timeline.fps == pytest.approx(FILES[name].get("fps", 10))


@pytest.mark.parametrize(
    "name", ["closed.mp4", "open.mp4", "edit-list.mp4", "hevc.mp4", "open.ts", "vp9.webm"]
)
def test_ordinary_files_are_not_decoded_whole(name, tmp_path, monkeypatch):
    path = write_video(tmp_path / name, frames=50, **FILES[name])
    monkeypatch.setattr(coded, "_all_frames", lambda *_: pytest.fail("took the slow route"))
    assert_as_sequential(path)


@pytest.mark.slow
@needs_data
@pytest.mark.long
def test_real_videos_equal_a_sequential_decode():
    folders = ("torchcodec", "llama-factory/mllm_demo_data", "lhotse/test/fixtures")
    paths = [p for folder in folders for p in (DATA / folder).iterdir() if "rotated" not in p.name]
    videos = [path for path in paths if path.suffix in (".mp4", ".mkv", ".webm", ".avi")]
    assert len(videos) > 10
    for path in videos:
        if path.name == "big_buck_bunny_small.mp4":  # 320x240, with pixels of 4:3.
            assert read(path, lambda _: [0]).source_size == (240, 427)
        else:
            assert_as_sequential(path, trials=2)


def test_a_stream_that_starts_inside_a_group_counts_only_shown_frames(tmp_path):
    path = tmp_path / "a.ts"
    write_video(path, frames=50, options=GROUPS)
    with av.open(str(path)) as source, av.open(str(tmp_path / "late.ts"), "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in [p for p in source.demux(video=0) if p.size][5:]:
            packet.stream = stream
            target.mux(packet)
    clip, _ = assert_as_sequential(tmp_path / "late.ts")
    assert (len(clip.timeline), clip.repeatable) == (38, False)


def test_false_keyframes_do_not_give_wrong_frames(tmp_path):
    path = tmp_path / "a.mp4"
    write_video(path, frames=30, codec="mpeg4", options={"g": "12"})
    path.write_bytes(path.read_bytes().replace(b"stss", b"free"))
    assert_as_sequential(path)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_variable_rate_gives_the_real_times(name, tmp_path):
    times = [0, 40, 80, 500, 540, 2000, 2040, 2100]
    clip = read(write_video(tmp_path / name, frames=8, fps=25, times=times, options={"bf": "0"}))
    assert [clip.timeline.seconds(i) for i in range(8)] == [time / 1000 for time in times]
    assert clip.timeline.fps == pytest.approx(8 / 2.14, rel=0.02)


def test_a_rotated_video_comes_out_as_shown(tmp_path):
    path = write_video(tmp_path / "a.mp4", frames=3, rotation=90)
    # The coded top-right corner goes to the top left: a quarter turn anticlockwise.
    assert np.array_equal(read(path).pixels, all_frames(path)[0].swapaxes(1, 2)[:, ::-1])


@pytest.mark.parametrize(
    "name",
    [
        "closed.mp4",
        "fast-start.mp4",
        "open.mkv",
        "vp9.webm",
        "b-frames.avi",
        "moving.gif",
        "h264.flv",
    ],
)
def test_a_truncated_video_is_rejected(name, tmp_path):
    path = write_video(tmp_path / name, frames=90, **FILES[name])
    for share in (0.95, 0.6):
        assert reason(cut(path, share)) == "truncated_media"


@pytest.mark.parametrize("name", ["fast-start.mp4", "open.mkv", "b-frames.avi"])
def test_a_video_whose_tail_is_zeros_is_rejected(name, tmp_path):
    path = tmp_path / name
    write_video(path, frames=90, **FILES[name])
    data = path.read_bytes()
    path.write_bytes(data[: len(data) * 6 // 10].ljust(len(data), b"\0"))
    assert reason(path) in ("truncated_media", "bad_media")


def test_files_that_are_no_videos_are_rejected(tmp_path):
    write_video(tmp_path / "real.ts")
    (tmp_path / "notes.txt").write_text("FFmpeg would render this text as a video.\n" * 200)
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile real.ts\n")
    (tmp_path / "play.m3u8").write_text(
        "#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\nreal.ts\n#EXT-X-ENDLIST\n"
    )
    write_image(tmp_path / "photo.mp4", format="JPEG")
    write_sound(tmp_path / "sound.mp4", format="WAV")
    for name in ("notes.txt", "list.mp4", "play.m3u8", "photo.mp4", "sound.mp4"):
        assert reason(tmp_path / name) == "bad_media"


def test_a_cover_picture_and_broken_tags_are_passed_over(tmp_path):
    path = tmp_path / "a.mp4"
    with av.open(write_video(tmp_path / "b.mp4", 5)) as old, av.open(str(path), "w") as new:
        new.metadata["title"] = "broken"
        cover = new.add_stream("mjpeg", width=16, height=16, pix_fmt="yuvj420p")
        cover.disposition = av.stream.Disposition.attached_pic.value
        stream = new.add_stream_from_template(old.streams.video[0])
        new.mux(cover.encode(av.VideoFrame(16, 16, "yuvj420p")) + cover.encode(None))
        for packet in (packet for packet in old.demux(video=0) if packet.size):
            packet.stream = stream
            new.mux(packet)
    with av.open(str(path)) as written:
        assert len(written.streams.video) == 2
    path.write_bytes(path.read_bytes().replace(b"broken", b"\xff\xfe\xff\xfe\xff\xfe"))
    assert np.array_equal(read(path).pixels, all_frames(tmp_path / "b.mp4")[0])


@pytest.mark.parametrize(
    ("tags", "red"),
    [
        ("colormatrix=smpte170m", (81, 90, 240)),
        ("colormatrix=bt709", (63, 102, 240)),
        ("colormatrix=bt709:fullrange=on", (54, 99, 255)),
    ],
)
def test_colours_follow_the_streams_matrix_and_range(tags, red, tmp_path):
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        options = {"x264-params": tags, "qp": "0"}
        stream = container.add_stream("libx264", options=options, width=16, height=16)
        planes = np.repeat(np.array(red, np.uint8), [256, 64, 64]).reshape(24, 16)
        frame = av.VideoFrame.from_ndarray(planes, format="yuv420p")
        container.mux(stream.encode(frame) + stream.encode(None))
    assert np.abs(read(tmp_path / "a.mp4").pixels - np.array([255, 0, 0])).max() <= 3
