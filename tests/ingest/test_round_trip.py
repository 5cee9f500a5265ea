"""What `inspect --jsonl` prints, `ingest` reads back as the same samples."""

import random
import subprocess
import sys

import msgspec
import pytest

from mmprep.format.manifest import read_any_manifest
from mmprep.format.samples import read_samples
from mmprep.sample import Audio, Box, Image, Points, Sample, Tensor, Text, Turn, Video
from tests.support.pipeline import ingest, write_jsonl
from tests.support.samples import ingested, llava, printed

WORDS = ["<image>", "<video>", "<sound-1>", "<IMG_CONTEXT>", '<img src="a.jpg">', "<en><asr>"]
WORDS += ["\n", " ", "\r", "\0", "猫", "\u2028", "007", '"', "\\", "[1]", "{}", "data:,x"]
FILES = ["a.jpg", "back\\slash.jpg", " é .mp4", "a.ark:7"]


def random_sample(draw, number, folder):
    def maybe(value, otherwise=None):
        return value if draw.random() < 0.3 else otherwise

    def text():
        return "".join(draw.choices(WORDS, k=draw.randrange(4)))

    def file(kind, **fields):
        known = maybe({"digest": "abc"}, {"crc32": 7})
        place = maybe({"offset": 2, "size": 3, **known}, {})
        return kind(str(folder / draw.choice(FILES)), **place, **fields)

    def part():
        clip, purpose = maybe((0.5, maybe(2.0))), maybe(draw.choice(["speech", "mask"]))
        return draw.choice(
            [
                *[Text(text(), maybe((text(), text()), ()))] * 6,
                file(Image, purpose=purpose, page=maybe(2)),
                file(Audio, clip=clip, purpose=purpose, channel=maybe(0)),
                Audio(channels=[file(Audio), file(Audio)], clip=clip, channel=maybe(1)),
                file(Video, clip=clip, fps=maybe(2.5)),
                Video(frames=[file(Image), file(Image)], fps=maybe(2.0), clip=clip),
                file(Tensor),
                Box(
                    (0.0, 1.5, 2.0, 3.0),
                    draw.randrange(2),
                    maybe("0-1000", "pixels"),
                    maybe("a cat"),
                ),
                Points([(1.0, 0.0, 0)], draw.randrange(2), maybe("0-1", "pixels"), maybe("<bbox>")),
            ]
        )

    def turn():
        role = draw.choice(["system", "user", "assistant", "tool", "document"])
        function = {"name": "f", "arguments": {"x": [text(), None]}}
        calls = maybe([{"type": "function", "function": function}]) if role == "assistant" else None
        content = [part() for _ in range(draw.randrange(0 if calls else 1, 4))]
        verdict = maybe(draw.random() < 0.5) if role == "assistant" else None
        train = verdict is not False and maybe(False, True)
        return Turn(role, content, train, calls, maybe("c1"), maybe("n"), maybe("hm"), verdict)

    def turns(least=1):
        return [turn() for _ in range(draw.randrange(least, 4))]

    keys = ["image", "messages", "extra", "id", " Odd "]
    extra = {
        draw.choice(keys): draw.choice([text(), None, 10**30, {"a": [1.5]}])
        for _ in range(number % 3)
    }
    sample = Sample(f"{number}{text()}", "", 0, turns(), maybe([{"name": text()}]), extra)
    if number % 4 == 0:
        sample.messages, sample.chosen, sample.rejected = turns(0), turns(), turns()
    return sample


def stored(folder):
    (part,) = read_any_manifest(str(folder)).parts
    found = read_samples(str(folder / part.name), range(part.count))
    return [msgspec.structs.replace(sample, source="", record=0) for sample in found]


@pytest.mark.parametrize("seed", range(4))
def test_any_sample_survives(seed, tmp_path):
    for name in FILES:
        (tmp_path / name).write_bytes(b"content")
    draw = random.Random(seed)
    samples = [random_sample(draw, number, tmp_path) for number in range(300)]
    fields = ("id", "messages", "chosen", "rejected", "tools", "extra")
    records = [msgspec.to_builtins({key: getattr(s, key) for key in fields}) for s in samples]
    ingest(write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "first", strict=True)
    assert stored(tmp_path / "first") == samples
    ingest(write_jsonl(tmp_path / "b.jsonl", printed(tmp_path / "first")), tmp_path / "second")
    assert stored(tmp_path / "second") == samples


def test_the_two_commands_can_be_piped(tmp_path):
    (tmp_path / "a.jpg").touch()
    rows = [
        llava("<image>\nColour?", "Red.", id=7, image="a.jpg"),
        {"image": "data:,x", "text": "y"},
    ]
    first = ingested(write_jsonl(tmp_path / "a.jsonl", rows))
    line = '"$0" -m mmprep inspect out --jsonl | "$0" -m mmprep ingest - -o again'
    subprocess.run(["sh", "-c", line, sys.executable], cwd=tmp_path, check=True)
    assert printed(tmp_path / "again") == first
    image = {"type": "image", "path": f"{tmp_path}/a.jpg", "written": "<image>\n"}
    assert first[0]["messages"][0]["content"][0] == image
