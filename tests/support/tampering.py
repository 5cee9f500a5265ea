"""Changing an output and mending its checksums, without mmprep: what a bug would have written."""

import io
import json
import tarfile
import zlib
from contextlib import contextmanager
from itertools import groupby

import numpy as np

from mmprep.errors import RunError
from mmprep.verify.command import verify
from tests.support.dense import write_part
from tests.support.pipeline import read_stored


def faults(folder, **options):
    """What `verify` names, and its verdict."""
    found = []
    try:
        lines = verify(str(folder), found.append, **options)
    except RunError as error:
        return [*map(str, found), f"error: {error}"]
    assert not found
    return lines


def named(found, *pieces):
    return any(all(piece in line for piece in pieces) for line in found)


def read_records(path):
    with tarfile.open(path) as tar:
        files = [(*m.name.split(".", 1), tar.extractfile(m).read()) for m in tar]
    return {
        key: {
            name: json.loads(data) if name == "meta.json" else np.load(io.BytesIO(data))
            for _, name, data in own
        }
        for key, own in groupby(files, lambda file: file[0])
    }


@contextmanager
def manifest_of(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    yield manifest
    (folder / "manifest.json").write_text(json.dumps(manifest))


def relist(folder, name):
    data = (folder / name).read_bytes()
    with manifest_of(folder) as manifest:
        (file,) = (f for f in manifest["parts"] + manifest["indexes"] if f["name"] == name)
        file.update(size=len(data), crc32=zlib.crc32(data))


def _sealed(record):
    meta, files = record["meta.json"], {}
    members = [*meta["members"].values()]
    members += [member for item in meta["media"] for member in item["members"].values()]
    for member in members:
        np.save(buffer := io.BytesIO(), array := record[member["file"]])
        data = files[member["file"]] = buffer.getvalue()
        member.update(size=len(data), crc32=zlib.crc32(data))
        member["shape"] = record.get("shapes", {}).get(member["file"], array.shape)
    fields = {name: value for name, value in meta.items() if name != "crc32"}
    rest = json.dumps(fields, separators=(",", ":")).encode()[1:]
    return {"meta.json": b'{"crc32":"%08x",' % zlib.crc32(rest) + rest, **files}


@contextmanager
def rewritten(folder, name):
    """Gives its records by key, with their media. What the store has stays as it is there."""
    if name.endswith(".bin"):
        part = name[len("part-") : -len(".bin")]
        records = {r["__key__"]: r for r in read_stored(folder) if r["__key__"].startswith(part)}
        yield records
        write_part(folder / name, records)
        relist(folder, name)
        return
    records, offsets = read_records(folder / name), []
    yield records
    with tarfile.open(folder / name, "w", format=tarfile.USTAR_FORMAT) as tar:
        for key, record in records.items():
            offsets.append(tar.offset)
            for file, data in _sealed(record).items():
                info = tarfile.TarInfo(f"{key}.{file}")
                info.size = len(data)
                tar.addfile(info, io.BytesIO(data))
        offsets.append(tar.offset)
    relist(folder, name)
    if (index := folder / f"{name}.idx").exists():
        index.write_bytes(np.array(offsets, "<u8").tobytes())
        relist(folder, f"{name}.idx")


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)
