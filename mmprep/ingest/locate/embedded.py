"""The bytes of media that a record holds itself: base64, data URLs, PIL images and arrays.

Decoded media is saved in a lossless format.
"""

import binascii
import io
import re
from typing import Any
from urllib.parse import unquote_to_bytes

import numpy as np

from mmprep.errors import BadSample
from mmprep.ingest.values import bad_record, brief

_ORIENTATION = 0x0112
_MOST_CHANNELS = 8
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def image_file(image: Any) -> dict[str, Any]:
    """From a PIL image. Only one that was never loaded is sure to equal its file."""
    from PIL import Image

    try:
        if getattr(image, "tile", None) and image.tell() == 0 and (file := image.fp):
            position, _, data = file.tell(), file.seek(0), file.read()
            file.seek(position)
            return {"bytes": data, "path": "image.png"}
        exif, file = Image.Exif(), io.BytesIO()
        image.load()
        if (orientation := image.getexif().get(_ORIENTATION)) is not None:
            exif[_ORIENTATION] = orientation
        if image.mode in ("CMYK", "I", "F"):
            image.save(file, "TIFF", exif=exif, compression="tiff_deflate")
        else:
            image = image if image.mode in _PNG_MODES else image.convert("RGB")
            image.save(file, "PNG", exif=exif, compress_level=1)
    except (OSError, ValueError, AssertionError, SystemError) as error:
        raise bad_record(
            f"a PIL image cannot be read ({error!r:.200}); keep its file open, or give its path"
        ) from None
    return {"bytes": file.getvalue(), "path": "image.png"}


def pixels_file(pixels: Any) -> dict[str, Any]:
    """From uint8 [height, width, channels], or a video with its frames first."""
    from PIL import Image

    if pixels.shape[-1] not in (1, 3, 4) or not pixels.size:
        raise bad_record(
            f"pixels must have 1, 3 or 4 channels last, not {pixels.shape}; transpose them"
        )
    if pixels.ndim == 3:
        return image_file(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))
    np.save(file := io.BytesIO(), np.ascontiguousarray(pixels))
    return {"bytes": file.getvalue(), "path": "video.npy"}


def wav_bytes(sound: dict[str, Any]) -> bytes:
    """From Hugging Face's {array, sampling_rate}. Of two axes, the shorter is the channels."""
    from scipy.io import wavfile  # soundfile would write the time of day into the header.

    rate = sound.get("sampling_rate")
    if not (isinstance(rate, int | float | np.integer) and 0 < rate < 1e7 and rate == int(rate)):
        raise bad_record(f"a sound's 'sampling_rate' must be a whole number, not {brief(rate)}")
    try:
        wave = np.asarray(sound["array"])
    except ValueError:
        wave = np.empty(0)
    if wave.ndim == 2 and wave.shape[0] < wave.shape[1]:
        wave = wave.T
    # Other integers do not say what their full scale is.
    known = wave.dtype.kind == "f" or wave.dtype in (np.int16, np.int32)
    if not (wave.ndim in (1, 2) and 0 < wave.size <= _MOST_CHANNELS * len(wave) and known):
        raise bad_record(
            "a sound's 'array' must hold floats from -1 to 1, or int16, for each channel, not "
            f"{wave.dtype} {list(wave.shape)}; convert it"
        )
    wave = wave if wave.dtype in (np.int16, np.int32) else wave.astype(np.float32)
    wavfile.write(file := io.BytesIO(), int(rate), np.ascontiguousarray(wave))
    return file.getvalue()


# JPEG, PNG, GIF, RIFF, FLAC, Ogg, ID3, BMP and MP4, as base64 spells their first bytes.
BASE64_MEDIA = re.compile(
    r"(/9j/|iVBORw0K|R0lGOD|UklGR|ZkxhQ|T2dnU|SUQz|Qk|AAAA..Z0eX)[\w+/=\s-]{40,}"
)

_DATA_URL = re.compile(r"data:[^,]{0,200}?(;base64)?,")

_URL_SAFE = str.maketrans("-_", "+/", " \r\n")


def embedded_bytes(text: str) -> bytes | None:
    if start := _DATA_URL.match(text):
        body = text[start.end() :]
        return from_base64(body) if start[1] else unquote_to_bytes(body)
    return from_base64(text) if BASE64_MEDIA.fullmatch(text) else None


def from_base64(text: str) -> bytes:
    plain = text.translate(_URL_SAFE).rstrip("=")
    try:
        return binascii.a2b_base64(plain + "=" * (-len(plain) % 4), strict_mode=True)
    except ValueError as error:
        raise BadSample(
            "bad_media",
            f"the embedded media {brief(text)} is not base64 ({error}); encode it again",
        ) from None
