"""Naming a file's format by its first bytes, for messages about files that cannot be used."""

import re
from typing import Literal, NamedTuple

FormatKind = Literal["archive", "compressed", "data", "sheet", "document", "media", "download"]

_SIGNATURES: dict[FormatKind, dict[bytes, str]] = {
    "download": {
        rb"(?i)\s*<(!doctype html|html)": "a web page",
        rb"version https://git-lfs": "a Git LFS pointer",
        rb"\0+\Z": "only zeros at its start",
    },
    "sheet": {
        rb"PK\x03\x04.*opendocument\.spreadsheet": "an OpenDocument sheet",
        rb"\xd0\xcf\x11\xe0": "an old or an encrypted Office file",
    },
    "media": {
        rb"%PDF-": "a PDF document",
        rb"\xff\xd8\xff": "a JPEG image",
        rb"\x89PNG": "a PNG image",
        rb"GIF8[79]a": "a GIF image",
        rb"RIFF....WEBP": "a WebP image",
        rb"II\*\0|MM\0\*": "a TIFF or a camera's raw image",
        rb"\xff\x0a|\0\0\0\x0cJXL ": "a JPEG XL image",
        rb"8BPS\0": "a Photoshop image",
        rb"\x76\x2f\x31\x01": "an OpenEXR image",
        rb".{128}DICM\x02\0": "a DICOM image",
        rb"\s*(<\?xml [^>]*>\s*)?(<!DOCTYPE |<)svg": "an SVG drawing",
        rb"\0...ftyp(hei|mif1)": "a HEIC image",
        rb"\0...ftypavi": "an AVIF image",
        rb"\0...ftyp": "an MP4 or a QuickTime file",
        rb"\x1a\x45\xdf\xa3": "a Matroska or a WebM file",
        rb"RIFF....AVI ": "an AVI video",
        rb"RIFF....WAVE": "a WAV sound",
        rb"fLaC[\0\x80]": "a FLAC sound",
        rb"OggS\0": "an Ogg file",
        rb"ID3[\x02-\x04]": "an MP3 sound",
        rb"MThd\0": "a MIDI score",
    },
    "data": {
        rb"PK\x03\x04.{26}[^/]*/data\.pkl": "a file of torch.save",
        rb"PK\x03\x04.{26}[^/]{1,200}?\.npy": "a NumPy archive",
        rb"\x93NUMPY": "a NumPy array",
        rb"SQLite format 3\0": "an SQLite database",
        rb".{8}DUCK\x40": "a DuckDB database",
        rb".{16}\xde\xc0\xef\xbe": "an LMDB database",
        rb"\x89HDF\r\n": "an HDF5 file",
        rb"MATLAB \d\.\d MAT-file": "a MATLAB file",
        rb"Obj\x01": "an Avro file",
        rb"ORC[\0-\x1f].*\0": "an ORC file",
        rb"FEA1\0": "a Feather file of version 1",
        rb"\x0a\x23\xd7\xce": "an MXNet RecordIO file",
        rb'.{4}\0{4}\{".*"data_offsets"': "a safetensors file",
        rb".{4}\0{4}.{4}\x0a.{1,5}\x0a": "a TFRecord file",
        rb"(\xef\xbb\xbf)?\s*<(\?xml |!DOCTYPE)": "XML",
        rb"(\xef\xbb\xbf)?WEBVTT\b": "a file of subtitles",
    },
    "document": {rb"\{\\rtf": "a rich-text document"},
    "compressed": {
        rb"\x1f\x8b": "compressed with gzip",
        rb"\x28\xb5\x2f\xfd": "compressed with zstd",
        rb"\xfd7zXZ": "compressed with xz",
        rb"BZh\d1AY": "compressed with bzip2",
        rb"\x04\x22\x4d\x18": "compressed with LZ4",
        rb"7z\xbc\xaf": "a 7-Zip archive",
        rb"Rar!\x1a\x07": "a RAR archive",
    },
    "archive": {rb"PK(\x03\x04|\x05\x06)": "a zip archive"},
}
"""The first that matches counts."""


class FileFormat(NamedTuple):
    name: str
    """To follow "it is"."""
    kind: FormatKind


def format_of(head: bytes) -> FileFormat | None:
    """
    >>> format_of(b"%PDF-1.7").name, format_of(b"Plain text")
    ('a PDF document', None)
    """
    for kind, names in _SIGNATURES.items():
        for signature, name in names.items():
            if re.match(signature, head, re.DOTALL):
                return FileFormat(name, kind)
    return None
