"""A packed folder: names of shards and packs, and the indexes that readers open them by."""

from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from mmprep import storage
from mmprep.format.manifest import File, read_listed

_OFFSET = np.dtype("<u8")
_CHECKSUM = np.dtype("<u4")
COST = np.dtype("<f4")
USE = np.dtype([("pack", "<u4"), ("source", "<u2"), ("repeat", "<u2")])
"""Of each document of a shard: its pack there, its input, and 1 in all copies but one."""
VALIDATION = "validation/"
"""The start of the names of held-out shards: a folder, so that `*.tar` does not match them."""


def shard_name(number: int) -> str:
    return f"shard-{number:06d}.tar"


def pack_key(number: int) -> str:
    return f"{number:09d}"


def offsets_name(shard: str) -> str:
    return f"{shard}.idx"


def dump_offsets(offsets: Sequence[int]) -> bytes:
    """Where each pack starts, then where the last ends. Megatron-Energon reads this file too."""
    return np.array(offsets, _OFFSET).tobytes()


def read_offsets(folder: str, index: File) -> list[int]:
    """All of a shard's offsets, checked against the manifest's entry for them."""
    offsets: list[int] = np.frombuffer(read_listed(folder, index), _OFFSET).tolist()
    return offsets


def uses_name(shard: str) -> str:
    """Only shards with several sources or with repeats have this file."""
    return f"{shard}.uses"


def read_uses(folder: str, index: File) -> NDArray[np.void]:
    return np.frombuffer(read_listed(folder, index), USE)


def checksums_name(shard: str) -> str:
    """Shards of the first release lack this file."""
    return f"{shard}.crc"


def dump_checksums(checksums: Sequence[int]) -> bytes:
    """Each pack's `Record.checksum`. They tie the packs to the manifest, which lists this file."""
    return np.array(checksums, _CHECKSUM).tobytes()


def read_checksums(folder: str, index: File) -> list[int]:
    checksums: list[int] = np.frombuffer(read_listed(folder, index), _CHECKSUM).tolist()
    return checksums


def costs_name(shard: str) -> str:
    """The work of each pack. Shards of the first release lack this file."""
    return f"{shard}.cost"


def dump_costs(costs: Sequence[float]) -> bytes:
    return np.array(costs, COST).tobytes()


def pack_range(shard_path: str, number: int) -> tuple[int, int]:
    """Offset and size of a shard's pack."""
    data = storage.read_range(offsets_name(shard_path), number * 8, 16)
    start, end = np.frombuffer(data, _OFFSET).tolist()
    return start, end - start


def reader_indexes(train: Sequence[File], held_out: Sequence[File] = ()) -> dict[str, bytes]:
    """By name, the files with which wids and Megatron-Energon open the folder unprepared."""
    counts = {s.name: s.count for s in (*train, *held_out)}
    splits = {"train": [s.name for s in train]}
    documents = {"wids-meta.json": _wids(train)}
    if held_out:
        splits["val"] = [s.name for s in held_out]
        documents[f"{VALIDATION}wids-meta.json"] = _wids(held_out)
    documents |= {
        ".nv-meta/.info.json": {"shard_counts": counts},
        ".nv-meta/split.yaml": {"split_parts": splits},  # JSON is valid YAML.
        ".nv-meta/dataset.yaml": {"__module__": "megatron.energon", "__class__": "CrudeWebdataset"},
    }
    return {
        name: msgspec.json.format(msgspec.json.encode(document), indent=1) + b"\n"
        for name, document in documents.items()
    }


def _wids(shards: Sequence[File]) -> dict[str, object]:
    listed = [
        {"url": s.name.removeprefix(VALIDATION), "nsamples": s.count, "filesize": s.size}
        for s in shards
    ]
    return {"wids_version": 1, "shardlist": listed}
