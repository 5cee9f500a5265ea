"""Kinds of file that are given as annotations but are not read, and what to do with each."""

import re

from mmprep.storage.signatures import FileFormat, FormatKind, format_of

_FIXES: dict[FormatKind, str] = {
    "archive": "name a file in it as A.zip/FILE, or name it .xlsx if it is an Excel workbook",
    "compressed": "unpack it. Only one layer of gzip or zstd is read as it is",
    "data": "export its records as JSON Lines or Parquet",
    "sheet": "save it as CSV or .xlsx",
    "document": "save it as plain text",
    "media": "name the annotations that list it, or put a caption file of the same name beside it",
    "download": "fetch it again, from Git with `git lfs pull`",
}
_BY_SUFFIX = {
    **dict.fromkeys(["docx", "odt"], FileFormat("a word processor's document", "document")),
    **dict.fromkeys(["numbers", "xlsb"], FileFormat("a spreadsheet of another kind", "sheet")),
    "srt": FileFormat("a file of subtitles", "data"),
    "mds": FileFormat("a shard of Mosaic's MDS", "data"),
    "lance": FileFormat("a Lance file", "data"),
}
_KALDI = {
    rb"\S+ \0B": "a Kaldi archive of feature matrices, not waveforms; give the wav.scp instead",
    rb"\S+ RIFF....WAVE": "a Kaldi archive; name the .scp file that lists its entries",
}
_DAMAGED = {"tar": "tar", "tgz": "tar", "parquet": "Parquet file", "arrow": "Arrow file"}
UNKNOWN_BINARY = (
    "binary, and no annotation file that mmprep reads; give JSON, JSON Lines, CSV, TSV, Excel, "
    "Parquet, Arrow, text, a tar or a pickle"
)


def foreign_format(head: bytes, suffix: str) -> str | None:
    """What the file is and what to do, to follow "NAME is". `head` is how it begins."""
    if found := _BY_SUFFIX.get(suffix) or format_of(head):
        return f"{found.name}; {_FIXES[found.kind]}"
    for signature, what in _KALDI.items():
        if re.match(signature, head, re.DOTALL):
            return what
    if suffix in _DAMAGED:
        return f"no {_DAMAGED[suffix]}, or is empty or damaged at its start; fetch it again"
    if suffix in ("yaml", "yml") and not head.lstrip().startswith((b"{", b"[")):
        return f"YAML; give a recipe to `mmprep run`, or else {_FIXES['data']}"
    return None
