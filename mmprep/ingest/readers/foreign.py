"""Kinds of file that are given as annotations but are not read, and what to do with each."""

import re

from mmprep.ingest.values import kind_of

_EXPORT = "export its records as JSON Lines or Parquet"
_UNPACK = "unpack it. Only gzip and zstd are read as they are"
_MEDIA = "name the annotations that list it, or put a caption file of the same name beside it"

_BY_CONTENT = {
    rb"PK\x03\x04.*opendocument\.spreadsheet": "an OpenDocument sheet; save it as CSV or .xlsx",
    rb"PK\x03\x04.{26}[^/]*/data\.pkl": f"a file of torch.save; {_EXPORT}",
    rb"PK\x03\x04.{26}[^/]{1,200}?\.npy": f"a NumPy archive; {_EXPORT}",
    rb"PK(\x03\x04|\x05\x06)": "a zip archive; name a file in it as A.zip/FILE, or name it .xlsx "
    "if it is an Excel workbook",
    rb"\xd0\xcf\x11\xe0": "an old or an encrypted Excel or Word file; save it as CSV or .xlsx",
    rb"\xfd7zXZ": f"compressed with xz; {_UNPACK}",
    rb"BZh\d1AY": f"compressed with bzip2; {_UNPACK}",
    rb"\x04\x22\x4d\x18": f"compressed with LZ4; {_UNPACK}",
    rb"\x1f\x8b|\x28\xb5\x2f\xfd": "compressed twice; unpack it once",
    rb"7z\xbc\xaf": "a 7-Zip archive; unpack it",
    rb"Rar!\x1a\x07": "a RAR archive; unpack it",
    rb"SQLite format 3\0": f"an SQLite database; {_EXPORT}",
    rb".{8}DUCK\x40": f"a DuckDB database; {_EXPORT}",
    rb".{16}\xde\xc0\xef\xbe": f"an LMDB database; {_EXPORT}",
    rb"\x89HDF\r\n": f"an HDF5 file; {_EXPORT}",
    rb"MATLAB \d\.\d MAT-file": f"a MATLAB file; {_EXPORT}",
    rb"\x93NUMPY": f"a NumPy array; {_EXPORT}",
    rb"Obj\x01": f"an Avro file; {_EXPORT}",
    rb"ORC[\0-\x1f].*\0": f"an ORC file; {_EXPORT}",
    rb"FEA1\0": f"a Feather file of version 1; {_EXPORT}",
    rb"\x0a\x23\xd7\xce": f"an MXNet RecordIO file; {_EXPORT}",
    rb'.{4}\0{4}\{".*"data_offsets"': f"a safetensors file; {_EXPORT}",
    rb".{4}\0{4}.{4}\x0a.{1,5}\x0a": f"a TFRecord file; {_EXPORT}",
    rb"%PDF-": f"a PDF document; {_MEDIA}",
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*": f"an image; {_MEDIA}",
    rb"RIFF....WAVE|fLaC[\0\x80]|OggS\0|ID3[\x02-\x04]": f"a sound; {_MEDIA}",
    rb"\0...ftyp|\x1a\x45\xdf\xa3|RIFF....AVI ": f"a video or other media; {_MEDIA}",
    rb"\S+ \0B": "a Kaldi archive of feature matrices, not waveforms; give the wav.scp instead",
    rb"\S+ RIFF....WAVE": "a Kaldi archive; name the .scp file that lists its entries",
    rb"(?i)\s*<(!doctype html|html)": "a web page, perhaps from a failed download; fetch it again",
    rb"(\xef\xbb\xbf)?\s*<(\?xml |!DOCTYPE)": f"XML; {_EXPORT}",
    rb"(\xef\xbb\xbf)?WEBVTT\b": "a file of subtitles; write each cue as a record with a 'clip'",
    rb"\{\\rtf": "a rich-text document; save it as plain text",
    rb"version https://git-lfs": "a Git LFS pointer; get its content with `git lfs pull`",
}
_BY_SUFFIX = {
    **dict.fromkeys(["docx", "odt"], "a word processor's document; save it as plain text"),
    **dict.fromkeys(["numbers", "xlsb"], "a spreadsheet of another kind; save it as CSV or .xlsx"),
    **dict.fromkeys(["yaml", "yml"], f"YAML. If it is a recipe, use `mmprep run`; else {_EXPORT}"),
    "srt": "a file of subtitles; write each cue as a record with a 'clip'",
    "mds": f"a shard of Mosaic's MDS; {_EXPORT}",
    "lance": f"a Lance file; {_EXPORT}",
}
_DAMAGED = {"tar": "tar", "tgz": "tar", "parquet": "Parquet file", "arrow": "Arrow file"}


def foreign_format(head: bytes, suffix: str) -> str | None:
    """What the file is and what to do, to follow "NAME is". `head` is how it begins."""
    if suffix in _BY_SUFFIX and (head.startswith(b"PK") or not head.lstrip().startswith(b"{")):
        return _BY_SUFFIX[suffix]
    for magic, what in _BY_CONTENT.items():
        if re.match(magic, head, re.DOTALL):
            return what
    if suffix in _DAMAGED:
        return f"no {_DAMAGED[suffix]}, or is empty or damaged at its start; fetch it again"
    return None


def unknown_format(head: bytes, suffix: str) -> str:
    """For a file that is no text."""
    if kind_of(f".{suffix}"):
        return f"media; {_MEDIA}"
    if not head.strip(b"\0"):
        return "only zeros at its start, as after a failed download; fetch it again"
    return (
        "binary, and no annotation file that mmprep reads; give JSON, JSON Lines, CSV, TSV, Excel, "
        "Parquet, Arrow, text, a tar or a pickle"
    )
