"""Encoded folders written directly, for lengths and shapes that would be slow to encode.

They have the first release's form: each document is in a tar, with its media.
"""

import zlib

import numpy as np

from mmprep import storage
from mmprep.format.encoded import IndexRow, dump_index
from mmprep.format.layouts import Normalisation, Tiles
from mmprep.format.manifest import Counts, EncodeManifest, File, dump_manifest
from mmprep.format.meta import Document, MediaItem, Meta, TurnSpans
from mmprep.format.model import ModelInfo
from mmprep.format.records import (
    ArrayMember,
    end_tar,
    media_file,
    token_members,
    write_head,
    write_members,
)

PAD, BOS, EOS, OPEN, IMAGE, CLOSE = range(6)
_LAYOUT = Tiles(IMAGE, "pixel_values", Normalisation(1, (0,) * 3, (1,) * 3), 1, 1)
MODEL = ModelInfo("drawn", "drawn", "", "", "", 1 << 30, PAD, False, {"image": _LAYOUT}, {})


def page(*parts, bos=False, **fields):
    """An interleaved document. A part is a number of words, or (reference, placeholders)."""
    return {"parts": parts, "bos": bos, "group": None, "role": None, **fields}


def _encode(number, spec, source):
    """Each word's id is unique, and each placeholder's pixel holds its page and its place."""
    ids, labels, media, tensors = [BOS] * spec["bos"], [-100] * spec["bos"], [], []
    for part in spec["parts"]:
        if isinstance(part, int):
            words = range(10_000 * (number + 1) + len(ids), 10_000 * (number + 1) + len(ids) + part)
            ids, labels = [*ids, *words], [*labels, *words]
            continue
        (ref, size), at = part, len(ids)
        pixels = np.array([[[[number % 256, (at + 1 + i) % 256, 1]]] for i in range(size)], "u1")
        tensors.append(fresh := ArrayMember.of(media_file(len(media), "pixels"), pixels))
        where = [(0, at + 1, size)], (0, at, size + 2)
        media.append(MediaItem("image", "decoded", ref, *where, 4 * size, {"pixels": fresh.member}))
        ids, labels = [*ids, OPEN, *[IMAGE] * size, CLOSE], labels + [-100] * (size + 2)
    content = int(spec["bos"]), len(ids) - spec["bos"]
    turn = TurnSpans("document", (0, len(ids) + 1), content, (len(ids), 1))
    arrays = {"input_ids": np.array([*ids, EOS]), "labels": np.array([-100, *labels[1:], EOS])}
    members, record = token_members(arrays), spec.get("record", number + 1)
    extra = spec.get("extra", {})
    document = Document(str(number), source, record, spec["group"], spec["role"], extra, [turn])
    meta = Meta([document], media, {name: fresh.member for name, fresh in members.items()})
    return meta, members.values(), tensors, len(ids) + 1, int((arrays["labels"] != -100).sum())


def write_encoded(folder, pages):
    """Page n gets the id `str(n)`."""
    rows, source = [], f"{folder.name}.jsonl"
    with storage.Writer(str(folder / "part-000000.tar")) as tar:
        for number, spec in enumerate(pages):
            meta, tokens, tensors, length, targets = _encode(number, spec, source)
            offset, cost = tar.size, sum(item.cost for item in meta.media)
            write_head(tar, str(number), meta, tokens)
            head_size = tar.size - offset
            write_members(tar, str(number), tensors)
            origin = str(number), source, meta.documents[0].record, str(number), spec["group"]
            sizes = length, targets, len(tensors), cost, cost, [item.ref for item in meta.media]
            rows.append(IndexRow(*origin, *sizes, offset, head_size, tar.size - offset))
        end_tar(tar)
    (folder / "part-000000.parquet").write_bytes(index := dump_index(rows))
    samples = len({row.record for row in rows})
    manifest = EncodeManifest(
        version="",
        settings={},
        inputs={},
        counts=Counts(samples, samples, 0),
        reasons={},
        notes={},
        parts=[File("part-000000.tar", tar.size, tar.crc32, len(rows))],
        indexes=[File("part-000000.parquet", len(index), zlib.crc32(index))],
        model=MODEL,
    )
    (folder / "manifest.json").write_bytes(dump_manifest(manifest))
    return folder


def random_pages(random, count, longest=30):
    def part():
        size = int(random.integers(1, longest))
        return size if random.random() < 0.6 else (f"ref{random.integers(1 << 40)}", size // 2 + 1)

    return [
        page(*(part() for _ in range(random.integers(4))), int(random.integers(1, longest)))
        for _ in range(count)
    ]


def documents(rows):
    """Each document of rows that webdataset read: its entry, token arrays and media tensors."""
    for row in rows:
        padded, meta = row["padded_seqlens.npy"], row["meta.json"]
        for number, (entry, start) in enumerate(
            zip(meta["documents"], padded.cumsum() - padded, strict=True)
        ):
            own = slice(start, start + row["seqlens.npy"][number])
            names = meta["members"].keys() - {"seqlens", "padded_seqlens"}
            media = [
                {**item, "pixels": row[item["members"]["pixels"]["file"]]}
                for item in meta["media"]
                if item["block"][0] == number
            ]
            yield {
                **entry,
                **{name: row[f"{name}.npy"][..., own] for name in names},
                "media": media,
            }
