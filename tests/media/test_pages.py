"""Files of several pictures, as an image and as a video, and the formats that need an extra."""

import sys

import numpy as np
import PIL.Image
import pytest
from PIL import ImageOps, TiffImagePlugin

from mmprep.errors import BadSample
from mmprep.media.image import ImageFile, read_image
from mmprep.media.video import image_as_video, read_frames
from mmprep.sample import Image, Video
from tests.support.media import cut, picture
from tests.support.pipeline import ROOT

HEIC = ROOT / "tests/fixtures/heic"
"""pillow-heif wrote `quarters()` with the orientations 6 and 5, and a red and a blue picture."""
RED, GREEN, BLUE, WHITE = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255)
COLOURS = [RED, GREEN, BLUE, WHITE]


def quarters(orientation):
    pixels = np.array(COLOURS, np.uint8).reshape(2, 2, 3).repeat(16, 0).repeat(32, 1)
    image = PIL.Image.fromarray(pixels)
    image.getexif()[274] = orientation
    return np.array(ImageOps.exif_transpose(image))


def write_animation(path, **options):
    first, *others = (PIL.Image.new("RGB", (32, 16), colour) for colour in COLOURS)
    first.save(path, save_all=True, append_images=others, **options)
    return str(path)


def write_pdf(path, *rotations):
    """Each page shows `quarters` at 144 dots an inch, within a margin that is cropped off."""
    drawing = "1 0 0 rg 5 13 16 8 re f 0 1 0 rg 21 13 16 8 re f 0 0 1 rg 5 5 16 8 re f"
    page = "/Type/Page/Parent 2 0 R/Contents 3 0 R/MediaBox[0 0 50 50]/CropBox[5 5 37 21]"
    kids = " ".join(f"{4 + number} 0 R" for number in range(len(rotations)))
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        f"<</Type/Pages/Kids[{kids}]/Count {len(rotations)}>>",
        f"<</Length {len(drawing)}>>stream\n{drawing}\nendstream",
        *(f"<<{page}/Rotate {degrees}>>" for degrees in rotations),
    ]
    body = "".join(f"{n} 0 obj\n{text}\nendobj\n" for n, text in enumerate(objects, 1))
    path.write_text(f"%PDF-1.4\n{body}trailer<</Root 1 0 R>>\n%%EOF\n")
    return str(path)


def read(video):
    return read_frames(video, lambda t: list(range(len(t))), lambda frames, _: list(frames))


def colours(frames):
    return [tuple((frame[8, 8] > 127) * 255) for frame in frames]


@pytest.mark.parametrize("suffix", ["webp", "png", "avif"])
def test_an_animation_is_a_video_with_its_own_times(suffix, tmp_path):
    path = write_animation(tmp_path / f"a.{suffix}", duration=[100, 300, 200, 400])
    for video in Video(path), Video(frames=[Image(path)]):  # Ingest goes by the name alone.
        clip = read(video)
        assert colours(clip.pixels) == COLOURS
        assert [clip.timeline.seconds(i) for i in range(4)] == [0, 0.1, 0.4, 0.6]
        assert (clip.timeline.duration, clip.repeatable) == (1, False)
    assert colours(read(Video(path, clip=(0.2, 0.5))).pixels) == [GREEN, BLUE]
    assert colours([read_image(Image(path, page=3))]) == [BLUE]
    assert colours(read(image_as_video(Image(path), 1)).pixels) == [RED]
    assert "first frame" in ImageFile(path).notes.pop()
    with pytest.raises(BadSample, match="is listed as one frame, but holds 4"):
        read(Video(frames=[Image(path)] * 2))


def test_an_animation_is_turned_and_has_no_poster_frame_or_made_up_times(tmp_path):
    exif = PIL.Image.Exif()
    exif[274] = 6
    clip = read(Video(write_animation(tmp_path / "a.webp", exif=exif, duration=0), fps=4))
    assert (clip.source_size, clip.timeline.seconds(3)) == ((32, 16), 0.75)
    poster = write_animation(tmp_path / "a.png", default_image=True, duration=50)
    assert colours(read(Video(poster)).pixels) == COLOURS[1:]


def test_a_tiffs_pages_have_their_own_size_and_orientation_and_previews_are_none(tmp_path):
    path = str(tmp_path / "a.tif")
    with TiffImagePlugin.AppendingTiffWriter(path, True) as file:
        for image, tags in [
            (picture(20, 10), {}),
            (picture(4, 2), {254: 1}),
            (PIL.Image.fromarray(quarters(1)), {274: 8}),
        ]:
            image.save(file, "TIFF", tiffinfo=tags)
            file.newFrame()
    assert np.array_equal(read_image(path), picture(20, 10))
    assert "choose it with `page`" in ImageFile(path).notes.pop()
    second = ImageFile(Image(path, page=2))
    assert np.array_equal(second.pixels(), quarters(8))
    assert (second.size, second.notes) == ((64, 32), set())
    assert [frame.shape[:2] for frame in read(Video(path)).pixels] == [(10, 20), (64, 32)]


@pytest.mark.parametrize(("name", "page"), [("a.jpg", 2), ("a.png", 0), ("a.tif", 2)])
def test_a_page_that_is_not_there_is_rejected(name, page, tmp_path):
    picture(8, 8).save(path := str(tmp_path / name))
    assert np.array_equal(read_image(Image(path, page=1)), read_image(path))
    with pytest.raises(BadSample, match=rf"has 1 page\(s\), so no page {page}"):
        read_image(Image(path, page=page))


def test_a_pdf_page_is_drawn_cropped_and_turned(tmp_path):
    path = write_pdf(tmp_path / "a.pdf", 0, 90, 180, 270)
    for page, orientation in enumerate([1, 6, 3, 8], 1):
        assert np.array_equal(read_image(Image(path, page=page)), quarters(orientation))
    assert np.array_equal(read_image(write_pdf(tmp_path / "one.pdf", 90)), quarters(6))
    with pytest.raises(BadSample, match="has 4 pages; give the record a `page`"):
        read_image(path)
    with pytest.raises(BadSample, match="is cut short"):
        read_image(Image(cut(path, 0.9), page=1))


def test_a_heic_photo_is_turned_once():
    for name, orientation in ("turned", 6), ("mirrored", 5):
        pixels = read_image(str(HEIC / f"{name}.heic"))
        assert np.abs(pixels.astype(int) - quarters(orientation)).mean() < 8
    path = str(HEIC / "two.heic")
    assert colours(read_image(Image(path, page=n)) for n in (None, 1, 2)) == [BLUE, RED, BLUE]


def test_without_its_extra_a_format_names_it(tmp_path, monkeypatch):
    for module, extra, path in [
        ("pi_heif", "heic", str(HEIC / "two.heic")),
        ("pypdfium2", "pdf", write_pdf(tmp_path / "a.pdf", 0)),
    ]:
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(BadSample, match=rf"pip install 'mmprep\[{extra}\]'"):
            read_image(path)
