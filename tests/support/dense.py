"""Encoded parts as docs/reference/stored-formats.md describes them, without mmprep.

A record is given in the form in which webdataset gives a pack.
"""

import json
import struct
import zlib

import numpy as np


def read_part(path):
    data, records = path.read_bytes(), {}
    while data:
        magic, checksum, size, text, tokens, part, row = struct.unpack_from("<4s6I", data)
        assert (magic, checksum) == (b"mmpd", zlib.crc32(data[8:size]))
        described = json.loads(data[28 : 28 + text])
        marked, values = np.split(np.frombuffer(data[28 + text : size], "<i4").copy(), [tokens])
        record = records[f"{part:06d}-{row:06d}"] = {
            "meta.json": {
                "documents": [described["document"]],
                "media": described.get("media", []),
            },
            "input_ids.npy": marked // 2,
            "labels.npy": np.where(marked % 2, marked // 2, -100),
        }
        for name, axes in described.get("arrays", {}).items():
            array, values = np.split(values, [int(np.prod([*axes, tokens]))])
            record[f"{name}.npy"] = array.reshape(*axes, tokens)
        assert not len(values)
        data = data[size:]
    return records


def write_part(path, records):
    """Media tensors among a record's entries only give their shapes."""
    with open(path, "wb") as file:
        for key, record in records.items():
            meta, ids = record["meta.json"], record["input_ids.npy"]
            for member in (m for item in meta["media"] for m in item["members"].values()):
                member["shape"] = record[member["file"]].shape
            others = {
                name.removesuffix(".npy"): array
                for name, array in record.items()
                if name.endswith(".npy") and not name.startswith(("media-", "input_ids", "labels"))
            }
            described = {
                "document": meta["documents"][0],
                "media": meta["media"],
                "arrays": {name: array.shape[:-1] for name, array in others.items()},
            }
            given = {name: value for name, value in described.items() if value}
            text = json.dumps(given, separators=(",", ":"), ensure_ascii=False).encode()
            text += b" " * (-len(text) % 4)
            arrays = 2 * ids + (record["labels.npy"] != -100), *others.values()
            body = text + b"".join(array.astype("<i4").tobytes() for array in arrays)
            place = map(int, key.split("-"))
            checked = struct.pack("<5I", 28 + len(body), len(text), len(ids), *place) + body
            file.write(b"mmpd" + struct.pack("<I", zlib.crc32(checked)) + checked)
