import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import simplejpeg
from PIL import Image, ImageOps

from mmprep.errors import BadSample
from mmprep.media.image import ImageFile, read_image
from tests.support.media import cut, picture, write_image


def reason(path):
    with pytest.raises(BadSample) as caught:
        read_image(str(path))
    assert str(path) in caught.value.message
    return caught.value.reason


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_images_come_out_upright(orientation, suffix, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = write_image(tmp_path / f"a.{suffix}", 50, 30, exif=exif)
    pixels = read_image(path)
    assert pixels.shape == ((30, 50, 3) if orientation < 5 else (50, 30, 3))
    with open(path, "rb") as file:
        assert np.array_equal(pixels, ImageOps.exif_transpose(Image.open(file)))


@pytest.mark.parametrize(
    ("mode", "options"),
    [("L", {}), ("CMYK", {}), ("RGB", {"progressive": True}), ("RGB", {"subsampling": 1})],
)
def test_jpeg_equals_pillow(mode, options, tmp_path):
    picture(51, 33).convert(mode).save(tmp_path / "a.jpg", **options)
    expected = Image.open(tmp_path / "a.jpg").convert("RGB")
    assert np.array_equal(read_image(str(tmp_path / "a.jpg")), expected)


def test_transparency_is_composited_on_white(tmp_path):
    Image.new("RGBA", (2, 2), (0, 0, 200, 51)).save(tmp_path / "alpha.png")
    assert read_image(str(tmp_path / "alpha.png"))[0, 0].tolist() == [204, 204, 244]
    palette = Image.new("P", (2, 1))
    palette.putpalette([9, 9, 9, 200, 0, 0])
    palette.putpixel((1, 0), 1)
    palette.save(tmp_path / "palette.gif", transparency=0)
    assert read_image(str(tmp_path / "palette.gif"))[0].tolist() == [[255, 255, 255], [200, 0, 0]]


def test_sixteen_bits_are_scaled(tmp_path):
    for path in (tmp_path / "deep.png", tmp_path / "deep.pgm"):
        Image.fromarray(np.array([[0, 0x8080, 0xFFFF]], np.uint16)).save(path)
        assert read_image(str(path))[0, :, 0].tolist() == [0, 128, 255]


@pytest.mark.parametrize(
    ("dtype", "values", "shown"),
    [
        ("i1", [-100, -60, 100], [0, 51, 255]),
        ("i2", [-1000, -600, 1000], [0, 51, 255]),
        ("i4", [-(2**31), 0, 2**31 - 1], [0, 128, 255]),
        ("u4", [0, 8 * 10**8, 4 * 10**9], [0, 51, 255]),
        ("i4", [3, 40, 200], [3, 40, 200]),
        ("i4", [999, 999], [255, 255]),
        ("f4", [3, 40, 200], [3, 40, 200]),
        ("f4", [-1, -0.6, 1, np.nan, np.inf, -np.inf], [0, 51, 255, 0, 255, 0]),
        ("f4", [np.nan], [0]),
    ],
)
def test_values_without_a_range_are_stretched(dtype, values, shown, tmp_path):
    row = np.array(values, f"<{dtype}")
    # Pillow writes few of these types. By tag: size, bits, black is zero, offset, bytes, type.
    tags = {256: len(row), 257: 1, 258: 8 * row.itemsize, 262: 1, 273: 8, 279: row.nbytes}
    tags[339] = " uif".index(row.dtype.kind)
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    head = b"II*\0" + struct.pack("<I", 8 + row.nbytes) + row.tobytes()
    (tmp_path / "a.tiff").write_bytes(head + struct.pack("<H", len(tags)) + entries + bytes(4))
    assert read_image(str(tmp_path / "a.tiff"))[0].T.tolist() == [shown] * 3


@pytest.mark.parametrize("kind", ["PNG", "WEBP"])
def test_content_decides_the_decoder(kind, tmp_path):
    path = write_image(tmp_path / "a.jpg", format=kind, lossless=True)
    assert np.array_equal(read_image(path), picture(64, 48))


def test_a_harmless_jpeg_quirk_is_accepted(tmp_path):
    path = tmp_path / "a.jpg"
    expected = np.array(Image.open(write_image(path)))
    path.write_bytes(path.read_bytes().replace(b"\xff\xda", b"junk\xff\xda", 1))
    assert np.array_equal(read_image(str(path)), expected)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "gif", "bmp", "tiff", "avif"])
@pytest.mark.parametrize("share", [0.01, 0.5, 0.97])
def test_a_truncated_image_is_rejected(suffix, share, tmp_path):
    path = cut(write_image(tmp_path / f"a.{suffix}", 200, 200), share)
    assert reason(path) in ("truncated_media", "bad_media")


@pytest.mark.parametrize("tail", [b"\xff\xd9", bytes(20_000)])
@pytest.mark.parametrize("quirk", [b"", b"junk"])
def test_half_a_jpeg_is_rejected_however_it_ends(tail, quirk, tmp_path):
    path = tmp_path / "a.jpg"
    cut(write_image(path, 200, 200))
    path.write_bytes(path.read_bytes().replace(b"\xff\xda", quirk + b"\xff\xda", 1) + tail)
    assert reason(path) == "truncated_media"


def test_a_png_whose_tail_is_zeros_is_rejected(tmp_path):
    path = tmp_path / "a.png"
    cut(write_image(path))
    path.write_bytes(path.read_bytes() + bytes(20_000))
    assert reason(path) == "truncated_media"


@pytest.mark.parametrize("field_type", [2, 5, 7, 11, 16])
def test_a_tiff_whose_offsets_have_the_wrong_type_is_rejected(field_type, tmp_path):
    path = tmp_path / "a.tiff"
    write_image(path)
    entry = struct.pack("<H", 273)
    path.write_bytes(path.read_bytes().replace(entry + b"\4", entry + bytes([field_type]), 1))
    assert reason(path) in ("bad_media", "truncated_media")


def test_files_that_are_no_images_are_rejected(tmp_path):
    (tmp_path / "page.jpg").write_text("<!DOCTYPE html><title>404</title>")
    (tmp_path / "empty.jpg").touch()
    assert reason(tmp_path / "page.jpg") == "bad_media"
    assert reason(tmp_path / "empty.jpg") == "truncated_media"
    assert reason(tmp_path / "absent.jpg") == reason(tmp_path) == "missing_media"


@pytest.mark.parametrize("side", [13_300, 60_000])
def test_a_huge_image_is_rejected_from_its_header(side, tmp_path):
    path = tmp_path / "a.png"
    write_image(path)
    data = bytearray(path.read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)
    assert reason(path) == "too_large"


@pytest.mark.parametrize(
    ("mode", "suffixes"),
    [
        ("1", "png bmp tiff pbm pcx"),
        ("L", "png tiff pgm jp2 sgi tga"),
        ("LA", "png tiff tga"),
        ("P", "png gif bmp tiff pcx tga"),
        ("PA", "tiff"),
        ("RGB", "bmp ppm jp2 qoi sgi tga pcx dds"),
        ("RGBA", "png tiff jp2 qoi tga dds"),
        ("RGBX", "tiff"),
        ("CMYK", "tiff"),
        ("YCbCr", "tiff"),
        ("LAB", "tiff"),
    ],
)
def test_every_mode_shows_the_picture(mode, suffixes, tmp_path):
    shown = Image.new("RGB", (4, 2), "white")
    colour = {"1": "black", "L": "grey", "LA": "grey"}.get(mode, (204, 51, 102))
    shown.paste(colour, (0, 0, 2, 2))
    stored = shown.convert("P").convert(mode) if mode == "PA" else shown.convert(mode)
    for suffix in suffixes.split():
        stored.save(tmp_path / f"a.{suffix}")
        difference = read_image(str(tmp_path / f"a.{suffix}")) - np.array(shown, int)
        assert np.abs(difference).max() <= (3 if mode in ("YCbCr", "LAB") else 0), suffix


def test_deep_tiffs_show_their_grey_levels(tmp_path):
    path, ramp = tmp_path / "a.tiff", np.array([[0, 0x8080, 0xFFFF]])
    for values in (ramp.astype("<u2"), ramp.astype(">u2"), (ramp / 0xFFFF).astype("f4")):
        Image.fromarray(values).save(path)
        assert read_image(str(path))[0, :, 1].tolist() == [0, 128, 255]
    Image.fromarray(ramp.astype("<u2")).save(path, tiffinfo={262: 0})  # White is zero.
    assert read_image(str(path))[0, :, 1].tolist() == [255, 127, 0]


@pytest.mark.parametrize("orientation", [None, 1, 6])
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff", "avif"])
def test_the_size_before_decoding_is_that_of_the_upright_pixels(suffix, orientation, tmp_path):
    (exif := Image.Exif())[274] = orientation
    path = write_image(tmp_path / f"a.{suffix}", 60, 40, **{"exif": exif} if orientation else {})
    image = ImageFile(path)
    assert image.size == ImageOps.exif_transpose(Image.open(path)).size[::-1]
    assert image.size == ((60, 40) if orientation == 6 else (40, 60)) == image.pixels().shape[:2]


def test_a_png_may_state_its_orientation_after_its_pixels(tmp_path):
    (exif := Image.Exif())[274] = 6
    data = Path(write_image(tmp_path / "a.png", 60, 40, exif=exif)).read_bytes()
    start = data.index(b"eXIf") - 4
    end = start + 12 + int.from_bytes(data[start : start + 4], "big")
    (tmp_path / "late.png").write_bytes(data[:start] + data[end:-12] + data[start:end] + data[-12:])
    assert ImageFile(str(tmp_path / "late.png")).size == (60, 40)


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp"])
def test_a_header_is_read_without_decoding_what_follows(suffix, tmp_path):
    data = Path(write_image(tmp_path / f"a.{suffix}", 300, 200)).read_bytes()
    (tmp_path / "cut").write_bytes(data[: len(data) // 2] + b"IEND")
    image = ImageFile(str(tmp_path / "cut"))
    assert image.size == (200, 300)
    with pytest.raises(BadSample):
        image.pixels()


def test_a_lossless_jpeg_is_never_decoded_at_a_small_scale(tmp_path, monkeypatch):
    def segment(marker, body):
        return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body

    def unscaled(*given, min_height, **more):
        assert not min_height, "it would write past the end of its buffer"
        return decode(*given, **more)

    header = [
        segment(0xC3, struct.pack(">BHHB", 8, 400, 400, 3) + b"R\x11\0G\x11\0B\x11\0"),
        segment(0xC4, b"\0\1" + bytes(15) + b"\1"),  # Each value is its neighbour's and one.
        segment(0xDA, b"\3R\0G\0B\0\1\0\0"),
    ]
    path, decode = tmp_path / "a.jpg", simplejpeg.decode_jpeg
    path.write_bytes(b"".join([b"\xff\xd8", *header, b"\x55" * 120_000, b"\xff\xd9"]))
    monkeypatch.setattr(simplejpeg, "decode_jpeg", unscaled)
    ImageFile(str(path)).check()
