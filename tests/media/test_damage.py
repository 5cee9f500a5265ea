"""Whatever happens to a file's bytes, the outcome is a result or a reject, never an exception."""

import gzip
import random
from contextlib import suppress
from pathlib import Path

import pytest

from mmprep.errors import BadSample
from mmprep.media import faults
from mmprep.media.audio import read_audio
from mmprep.media.image import read_image
from tests.support.decoding import decode
from tests.support.media import write_image, write_sound, write_video


def read_ends(path):
    return decode(path, lambda timeline: sorted({0, len(timeline) - 1}))


KINDS = [
    ("jpg png webp gif tiff avif qoi tga pcx sgi dds", write_image, read_image),
    ("mp4 ts mkv avi", lambda path: write_video(path, 26), read_ends),
    ("wav flac mp3 ogg", write_sound, lambda path: read_audio(path, 16000, 480_000)),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suffix", "write", "read"),
    [(suffix, *functions) for suffixes, *functions in KINDS for suffix in suffixes.split()],
)
def test_random_damage_is_never_our_exception(suffix, write, read, tmp_path):
    path, draw, survived = Path(write(tmp_path / f"a.{suffix}")), random.Random(0), 0
    whole = path.read_bytes()
    for _ in range(150):
        data = bytearray(whole)
        for _ in range(draw.randint(1, 6)):
            near_an_end = draw.randrange(-min(1200, len(data)), 400)
            data[draw.choice([near_an_end, draw.randrange(len(data))])] = draw.randrange(256)
        path.write_bytes(data)
        with suppress(BadSample):
            read(str(path))
            survived += 1
    assert survived < 150, "no damage was noticed"


@pytest.mark.parametrize(
    ("data", "named"),
    [
        (b"<svg xmlns='x'/>", "it is an SVG drawing"),
        (gzip.compress(b"x", mtime=0), "it is compressed with gzip"),
        (b"Not\nFound", "it is text ('Not Found')"),
        (bytes(range(9, 99)), "it has no known format"),
    ],
    ids=["svg", "gzip", "text", "binary"],
)
def test_a_format_that_no_decoder_reads_is_named(data, named):
    assert f"{named};" in str(faults.not_a("image", "a.jpg", data))
