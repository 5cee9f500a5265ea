"""Decoding, in the loader's workers, the media that a pack holds as original bytes."""

import numpy as np
import torch
from msgspec.structs import replace

from mmprep.errors import BadSample, RunError
from mmprep.format.compact import ORIGINAL
from mmprep.format.meta import DECODED, Member
from mmprep.format.records import Record, media_file
from mmprep.media.compact import decode_original
from mmprep.stream.pack import Pack

_ALIGN = 64


def decoded(pack: Pack) -> Pack:
    """The pack as the decoded store would have given it: again one buffer."""
    shard, meta, arrays = pack.record.path, pack.record.meta, {}
    for member in meta.members.values():
        arrays[member.file] = pack.tensor(member).numpy()
    items = []
    for number, item in enumerate(meta.media):
        tensors = {name: pack.tensor(member).numpy() for name, member in item.members.items()}
        if item.encoding == ORIGINAL and item.recipe:
            document = meta.documents[item.block[0]]
            try:
                tensors = (
                    decode_original(
                        tensors.pop(ORIGINAL).tobytes(), item.recipe, f"its {item.kind}"
                    )
                    | tensors
                )
            except BadSample as error:
                raise RunError(
                    f"{shard}, sample {document.id!r}: {error}. It decoded when it was encoded, "
                    "so install the same versions of the decoders here"
                ) from None
            item = replace(item, encoding=DECODED, recipe=None)
        files = {name: media_file(number, name) for name in tensors}
        arrays.update({files[name]: array for name, array in tensors.items()})
        items.append(replace(item, members={n: _member(files[n], a) for n, a in tensors.items()}))

    offsets, size = {}, 0
    for file, array in arrays.items():
        offsets[file] = size
        size += array.nbytes + -array.nbytes % _ALIGN
    buffer = torch.empty(size, dtype=torch.uint8)
    for file, array in arrays.items():
        place = buffer.numpy()[offsets[file] : offsets[file] + array.nbytes]
        place.view(array.dtype).reshape(array.shape)[...] = array
    members = {
        name: _member(member.file, arrays[member.file]) for name, member in meta.members.items()
    }
    return Pack(
        buffer,
        Record(shard, pack.record.offset, replace(meta, media=items, members=members), offsets),
    )


def _member(file: str, array: np.ndarray) -> Member:
    """Of an array that has no `.npy` header, and has passed its check."""
    return Member(file, array.shape, array.dtype.name, array.nbytes, 0)
