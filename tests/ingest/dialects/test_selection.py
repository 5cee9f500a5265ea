"""Which stretch, page or channel of its media a record shows."""

import tarfile

import pytest

from mmprep.errors import BadSample
from mmprep.format.manifest import read_any_manifest
from tests.support.pipeline import ingest, write_jsonl
from tests.support.samples import content, ingested, outline, read

QA = {"question": "q", "answer": "a"}
CLIP = "clip=(1.0, 3.5)"


def asked(*parts):
    return {"messages": [{"role": "user", "content": [*parts, "q"]}]}


@pytest.mark.parametrize(
    ("fields", "settings", "shown"),
    [
        ({"audio_filepath": "a", "offset": 1, "duration": 2.5}, {}, f"[audio a {CLIP}]"),
        ({"file": "a.wav", "Offset": "1", "Duration": "2.5"}, {}, f"[audio a.wav {CLIP}]"),
        ({"audio": "a", "offset": 1, "duration": None}, {}, "[audio a clip=(1.0, None)]"),
        ({"audio": "a", "duration": 2.5}, {}, "[audio a]"),
        ({"video": "v", "video_start": 1, "video_end": "0:03.5"}, {}, f"[video v {CLIP}]"),
        ({"video": {"path": "v", "start": 1, "end": 3.5}}, {}, f"[video v {CLIP}]"),
        (
            {"video": "v", "start": 1, "end": 3.5},
            {"column": ["clip_start=start", "clip_end=end"]},
            f"[video v {CLIP}]",
        ),
        ({"video": "v", "at": 1, "duration": 2.5}, {"column": "offset=at"}, f"[video v {CLIP}]"),
        (
            {"video": "v", "audio": "./v", "clip": [1, 3.5]},
            {},
            f"[video v {CLIP}] [audio v {CLIP}]",
        ),
        (
            {"video": "v", "audio": "a", "clip": [1, 3.5]},
            {"column": "video_clip=clip"},
            f"[video v {CLIP}] [audio a]",
        ),
        (
            {"video": "v", "audio": "a", "clip": [1, 3.5]},
            {"column": ["video_clip=clip", "audio_clip=clip"]},
            f"[video v {CLIP}] [audio a {CLIP}]",
        ),
        (
            {"video": "v", "speech": "a", "clip": [1, 3.5]},
            {},
            f"[video v {CLIP}] [audio a purpose=speech]",
        ),
        ({"audio_filepath": ["l", "r"]}, {}, "[audio l r]"),
        (
            {"audio_filepath": "['l', 'r']", "offset": 1, "duration": 2.5, "channel": "1"},
            {},
            f"[audio l r {CLIP} channel=1]",
        ),
        (
            {"audio_filepath": ["l", "r"]},
            {"column": "audios=audio_filepath"},
            "[audio l] [audio r]",
        ),
        ({"audio": ["l", "r"]}, {}, "[audio l] [audio r]"),
        ({"audio": "a", "channel": 0}, {}, "[audio a channel=0]"),
        ({"image": "a.TIF", "page": 2.0}, {}, "[image a.TIF page=2]"),
        ({"image": "a.pdf", "page_idx": "0"}, {}, "[image a.pdf page=1]"),
        ({"file": "a.pdf", "page_number": 3}, {}, "[image a.pdf page=3]"),
        ({"image": b"%PDF-\xff", "page": 2}, {}, "[image  page=2]"),
        ({"image": "scan", "p": 2}, {"column": "page=p"}, "[image scan page=2]"),
    ],
)
def test_a_field_chooses_the_same_in_every_dialect(fields, settings, shown):
    assert outline(read(fields | QA, **settings))[0] == f"user: {shown} q"
    assert outline(read(fields | {"text": "t"}, **settings)) == [f"document: {shown} t"]
    assert outline(read(fields | {"text": "t"}, user="q", **settings))[0] == f"user: {shown} q"


@pytest.mark.parametrize(
    ("part", "shown"),
    [
        ({"type": "audio", "audio": "a", "offset": 1, "duration": 2.5}, f"[audio a {CLIP}]"),
        ({"type": "video", "url": "v", "start_time": 1, "end_time": 3.5}, f"[video v {CLIP}]"),
        ({"type": "audio", "channels": ["l", "r"], "channel": 1}, "[audio l r channel=1]"),
        ({"type": "image", "path": "a.tif", "page": 2}, "[image a.tif page=2]"),
    ],
)
def test_a_part_chooses_for_itself(part, shown):
    assert outline(read(asked(part))) == [f"user: {shown} q"]


def test_parts_may_number_the_listed_images():
    record = asked({"type": "image", "index": 1}, {"type": "image", "index": 0})
    assert outline(read(record | {"images": ["a", "b"]})) == ["user: [image b] [image a] q"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (QA | {"video": "v", "audio": "a", "clip": [1, 2]}, "--column video_clip=clip"),
        (QA | {"audio": "a", "clip": [1, 2], "offset": 5}, "and also"),
        (asked({"type": "video", "path": "v", "clip": [0, 1]}) | {"clip": [1, 2]}, "and also"),
        (QA | {"audio": "a", "offset": "soon"}, "must be seconds"),
        (QA | {"image": "a", "clip": [1, 2]}, "no video or sound"),
        (QA | {"image": "a.pdf", "page": 0}, "from 1.*--column page_index="),
        (QA | {"audio": "a", "channel": -1}, "whole number from 0"),
        (
            {"audio_filepath": ["a", "b", "c"], "context": "[audio] or [audio]?", "answer": "a"},
            "2 audio placeholder.*3 audio file",
        ),
    ],
)
def test_a_choice_that_is_unclear_is_refused(record, message):
    with pytest.raises(BadSample, match=message):
        read(record)


def test_each_channel_is_located_or_stored_and_older_readers_are_told(tmp_path):
    (tmp_path / "left.wav").write_bytes(b"left")
    rows = [{"audio_filepath": ["left.wav", right], "text": "t"} for right in ("data:,right", "x")]
    (sample,) = ingested(write_jsonl(tmp_path / "a.jsonl", rows))
    channels = sample["messages"][0]["content"][0]["channels"]
    assert list(map(content, channels)) == [b"left", b"right"]
    manifest = read_any_manifest(str(tmp_path / "out"))
    assert (manifest.requires, manifest.reasons) == (["audio-channels"], {"missing_media": 1})


@pytest.mark.parametrize(("head", "requires"), [(b"II*\0....", ["image-pages"]), (b"\x89PNG", [])])
def test_a_tar_member_has_pages_by_its_content(head, requires, tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for name, data in (("k.tiff", head), ("k.json", b'{"page": 2, "caption": "t"}')):
            (tmp_path / name).write_bytes(data)
            tar.add(tmp_path / name, name)
    assert ingest(tmp_path / "a.tar", tmp_path / "out").requires == requires
