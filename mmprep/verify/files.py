"""What holds for every stage: the listed files, and the account of the records."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from mmprep import storage
from mmprep.format.manifest import MANIFEST, File, Manifest
from mmprep.format.rejects import REJECTS, Reject
from mmprep.format.shards import VALIDATION


@dataclass(frozen=True)
class Fault:
    file: str
    """Within the folder."""
    message: str
    key: str | None = None
    """Of the pack or sample, if the fault lies in one."""

    def __str__(self) -> str:
        """
        >>> print(Fault("shard-000000.tar", "labels.npy is missing", "000000007"))
        shard-000000.tar, key 000000007: labels.npy is missing
        """
        return f"{self.file}{'' if self.key is None else f', key {self.key}'}: {self.message}"


CHUNK = 1 << 22
_PARTS = {
    "ingest": r"samples-.*\.parquet",
    "encode": r"part-.*\.(bin|tar)",
    "pack": r"shard-.*\.tar",
}


def compare(file: File, size: int | None, crc32: int) -> list[Fault]:
    """Given what was found: a size of None if there is no such file."""
    if size is None:
        return [Fault(file.name, "is missing")]
    if size != file.size:
        return [Fault(file.name, f"has {size:,} bytes, but the manifest lists {file.size:,}")]
    return [] if crc32 == file.crc32 else [Fault(file.name, "fails the manifest's checksum")]


def check_file(folder: str, file: File) -> list[Fault]:
    path, crc32 = storage.join(folder, file.name), 0
    if (size := storage.file_size(path)) == file.size:
        try:
            crc32 = storage.file_crc32(path)
        except OSError as error:
            return [unreadable(file.name, error)]
    return compare(file, size, crc32)


def unreadable(name: str, error: OSError) -> Fault:
    return Fault(name, f"cannot be read ({error.strerror or error})")


def check_strangers(folder: str, manifest: Manifest) -> Iterator[Fault]:
    """A reader that opens `*.tar` would train on these."""
    listed = {file.name for file in manifest.parts + manifest.indexes}
    for inner in ("", VALIDATION):
        names = storage.names_in(storage.join(folder, inner))
        for name in names:
            if re.fullmatch(_PARTS[manifest.stage()], name) and inner + name not in listed:
                yield Fault(inner + name, "is not in the manifest; remove it")


def disagreement(what: str, listed: float, found: float, where: str) -> Iterator[Fault]:
    if listed != found:
        yield Fault(MANIFEST, f"gives {what} as {listed:,}, but {where} {found:,}")


def check_account(folder: str, manifest: Manifest) -> Iterator[Fault]:
    counts, path = manifest.counts, storage.join(folder, REJECTS)
    total = counts.kept + counts.rejected + counts.unselected
    yield from disagreement("read", counts.read, total, "kept, rejected and unselected sum to")
    if storage.file_size(path) is None:
        yield Fault(REJECTS, "is missing")
        return
    reasons, lines, decode = Counter[str](), 0, msgspec.json.Decoder(Reject).decode
    with storage.open_file(path) as file:
        for lines, line in enumerate(file, 1):
            try:
                reasons[decode(line).reason] += 1
            except (msgspec.DecodeError, UnicodeError) as error:
                yield Fault(REJECTS, f"line {lines} is no reject ({error})")
    yield from disagreement("rejected", counts.rejected, lines, f"{REJECTS} has")
    for reason in sorted({*reasons, *manifest.reasons}):
        listed = manifest.reasons.get(reason, 0)
        yield from disagreement(f"{reason} rejects", listed, reasons[reason], f"{REJECTS} has")
