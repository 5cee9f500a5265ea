"""Files that hold several pictures, and the two formats that need an extra: HEIC and PDF."""

import io
from importlib import import_module
from typing import Any, NamedTuple

from PIL import Image

from mmprep.errors import BadSample
from mmprep.media import faults

ANIMATIONS = ("WEBP", "PNG", "AVIF", "GIF")
PDF_DPI = 144
PDF_LONG_SIDE = 4096
"""Pixels. A poster, or a scan that calls each pixel a point, is drawn no larger."""
_HEIC_BRANDS = {b"heic", b"heix", b"heim", b"heis"}
_SUBFILE_TYPE, _PREVIEW_OR_MASK = 254, 0b101


class Page(NamedTuple):
    image: Image.Image
    of: int
    """How many the file has."""


def extra_for(head: bytes) -> str | None:
    """The extra that decodes a file which begins so, if it needs one."""
    if head.startswith(b"%PDF-"):
        return "pdf"
    return "heic" if _HEIC_BRANDS & brands_of(head) else None


def brands_of(head: bytes) -> set[bytes]:
    """The formats that a file of the MP4 family says it is."""
    end = min(int.from_bytes(head[:4], "big"), 64) if head[4:8] == b"ftyp" else 0
    return {head[at : at + 4] for at in range(8, end, 4)}


def open_page(data: bytes, name: str, page: int | None, formats: list[str]) -> Page:
    """`page` counts from 1. Without it, the picture that a viewer opens with."""
    if extra := extra_for(data):
        return (_pdf_page if extra == "pdf" else _heic_page)(data, name, page)
    image = Image.open(io.BytesIO(data), formats=formats)
    faults.require_sane_size(name, image.height, image.width)  # Seeking may decode.
    frames = frame_numbers(image)
    number = frames[_index(page, len(frames), name)] if page is not None else 0
    if len(frames) > 1 or image.format == "TIFF":
        image.seek(number)
    return Page(image, len(frames))


def frame_numbers(image: Any) -> list[int]:
    """Those of Pillow's frames that are pages or part of an animation, not previews or layers."""
    if image.format not in ("TIFF", *ANIMATIONS) or not image.is_animated:
        return [0]
    if image.format != "TIFF":  # An APNG may have a picture for viewers that do not animate.
        return list(range(bool(image.info.get("default_image")), image.n_frames))
    pages = []
    for number in range(image.n_frames):
        image.seek(number)
        if not image.tag_v2.get(_SUBFILE_TYPE, 0) & _PREVIEW_OR_MASK:
            pages.append(number)
    return pages or [0]


def _index(page: int | None, count: int, name: str) -> int:
    if page is not None and not 1 <= page <= count:
        raise BadSample(
            "bad_record",
            f"{name} has {count} page(s), so no page {page}; count `page` from 1, or ingest with "
            "--ignore page if the file is that page already",
        )
    return (page or 1) - 1


def _library(module: str, extra: str, name: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise BadSample(
            "unsupported_media",
            f"{name} is a {extra.upper()} file; run pip install 'mmprep[{extra}]'",
        ) from None


def _heic_page(data: bytes, name: str, page: int | None) -> Page:
    """libheif turns it as the container says. Its EXIF only repeats that, and is left behind."""
    file = _library("pi_heif", "heic", name).open_heif(io.BytesIO(data))
    picture = file[file.primary_index if page is None else _index(page, len(file), name)]
    faults.require_sane_size(name, *picture.size[::-1])
    pixels, mode = picture.data, picture.mode  # Decoding may correct the size and the stride.
    return Page(Image.frombytes(mode, picture.size, pixels, "raw", mode, picture.stride), len(file))


def _pdf_page(data: bytes, name: str, page: int | None) -> Page:
    """As a viewer shows it: cropped and turned, with annotations and filled forms, on white."""
    pdfium = _library("pypdfium2", "pdf", name)
    if b"%%EOF" not in data[-2048:]:  # PDFium would leave blank what is missing.
        raise faults.truncated(name, "the PDF has no end marker")
    try:
        document = pdfium.PdfDocument(data)
    except pdfium.PdfiumError as error:
        if "password" not in str(error).lower():
            raise
        raise BadSample("bad_media", f"{name} needs a password; save it without one") from None
    with document:
        document.init_forms()
        sheet = document[_index(page, len(document), name)]
        scale = min(PDF_DPI / 72, PDF_LONG_SIDE / max(sheet.get_size()))
        return Page(sheet.render(scale=scale).to_pil().convert("RGB"), len(document))
