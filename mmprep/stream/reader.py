"""Samples of webdataset, wids and Megatron-Energon pipelines become packs."""

import os
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from typing import Any

import msgspec
import numpy as np
import torch

from mmprep import storage
from mmprep.errors import RunError, SettingsError
from mmprep.format.compact import ORIGINAL
from mmprep.format.manifest import MANIFEST, PackManifest, read_manifest
from mmprep.format.meta import Member, Meta
from mmprep.format.records import META, ArrayMember, Record, load_meta, members_of
from mmprep.format.shards import checksums_name, read_checksums
from mmprep.stream.pack import Pack, aligned_buffer

StreamedSample = Mapping[str, Any]
"""A pack's tar members by name, as bytes or decoded."""

_WHOLE = "pass on whole WebDataset samples, with all their members and unchanged"


class PackReader:
    """Checks a streamed sample against its CRCs, and gives the pack that a `Collator` takes.

    The collator calls it by itself. As a stage of the pipeline, it does that work in the loader's
    workers, and also decodes the media of `--store compact` there.

    `manifest` is the shards' `manifest.json`, or its folder. The shards need not lie beside it.
    """

    def __init__(self, manifest: str | os.PathLike[str]) -> None:
        path = storage.absolute(os.fspath(manifest))
        self.folder = path.removesuffix(f"/{MANIFEST}")
        self.manifest = read_manifest(self.folder, PackManifest)
        self._shards = self.manifest.parts + self.manifest.validation_shards()
        self._firsts = list(accumulate((shard.count or 0 for shard in self._shards), initial=0))
        self._indexes = {file.name: file for file in self.manifest.indexes}
        self._checksums: dict[int, list[int]] = {}
        self._reads = 0

    def __call__(self, sample: StreamedSample) -> Pack:
        # wids keeps the dot before a member's name, and Energon puts the shard before the key.
        given = {str(name).lstrip("."): value for name, value in sample.items()}
        key = str(given.get("__key__", "")).rpartition("/")[2]
        shard = str(given.get("__url__") or given.get("__shard__") or "the stream")
        name = f"WebDataset sample {key or '?'} of {shard}"
        if META not in given:
            raise SettingsError(
                f"{name} has no {META}, only {', '.join(list(given)[:8])}; {_WHOLE}. "
                "A DataLoader needs batch_size=None or collate_fn=list"
            )
        meta, checksum = _meta(given[META], name)
        self._require_listed(key, meta, checksum, name)

        members = {member.file: member for member in members_of(meta)}
        if missing := [file for file in members if file not in given]:
            raise SettingsError(
                f"{name} lacks {missing[0]}, which its {META} lists; {_WHOLE}. Shards of "
                "`pack --media link` hold no media, and only PackedDataset follows their links"
            )
        buffer, offsets = aligned_buffer({file: member.size for file, member in members.items()})
        for file, member in members.items():
            place = buffer.numpy().data[offsets[file] : offsets[file] + member.size]
            _copy(given[file], member, place, name)
        pack = Pack(buffer, Record(shard, 0, meta, offsets, key=key, checksum=checksum))
        if any(item.encoding == ORIGINAL for item in meta.media):
            from mmprep.stream.compact import decoded  # Only this store needs the decoders.

            pack = decoded(pack)
        # A stream has no epochs, so each reading of a pack gets draws of its own.
        self._reads += 1
        return replace(pack, draw=f"{torch.initial_seed()} {self._reads} {key}")

    def _require_listed(self, key: str, meta: Meta, checksum: int, name: str) -> None:
        """Another folder's pack could be for another model."""
        arrays = {a.name: a.shape(self.manifest.seq_len) for a in self.manifest.model.row_arrays}
        shapes = {array: member.shape for array, member in meta.members.items()}
        fits = arrays.items() <= shapes.items() and "padded_seqlens" in shapes
        if fits and key.isdecimal():
            shard = bisect_right(self._firsts, int(key)) - 1
            fits = shard < len(self._shards)
            if fits and (listed := self._checksums_of(shard)):
                fits = listed[int(key) - self._firsts[shard]] == checksum
        if not fits:
            raise SettingsError(
                f"{name} is not one of the packs that {storage.join(self.folder, MANIFEST)} "
                "lists; give the manifest of the shards that are streamed"
            )

    def _checksums_of(self, shard: int) -> list[int]:
        """Empty if the shard's `.crc` file does not lie beside the manifest."""
        if shard not in self._checksums:
            file = self._indexes.get(checksums_name(self._shards[shard].name))
            present = file and storage.exists(storage.join(self.folder, file.name))
            self._checksums[shard] = read_checksums(self.folder, file) if file and present else []
        return self._checksums[shard]


def _raw(value: Any) -> Any:
    """wids leaves what it does not decode as a file in memory."""
    return value.getvalue() if hasattr(value, "getvalue") else value


def _meta(value: Any, name: str) -> tuple[Meta, int]:
    """With its checksum. Decoded JSON is written again, which gives the bytes that it came from."""
    data = msgspec.json.encode(value) if isinstance(value, Mapping) else _raw(value)
    data = data.encode() if isinstance(data, str) else bytes(data)
    if (meta := load_meta(data)) is None:
        raise _changed(META, name)
    return meta, int(msgspec.json.decode(data, type=_Checksum).crc32, 16)


class _Checksum(msgspec.Struct):
    crc32: str


def _copy(value: Any, member: Member, place: memoryview, name: str) -> None:
    """As the `.npy` file that it was. A DataLoader makes tensors of decoded arrays."""
    if isinstance(value, np.ndarray | torch.Tensor):
        array = ArrayMember.of(member.file, np.asarray(value))
        header, data, checksum = array.header, array.data, array.member.crc32
    else:
        header, data = b"", memoryview(_raw(value))
        checksum = storage.crc32(data)
    if (checksum, len(header) + len(data)) != (member.crc32, member.size):
        raise _changed(member.file, name)
    place[: len(header)], place[len(header) :] = header, data


def _changed(file: str, name: str) -> RunError:
    return RunError(
        f"{file} of {name} fails its check; restore the shard if it is damaged, or else {_WHOLE}. "
        "To augment media, give the collator a media_transform"
    )
