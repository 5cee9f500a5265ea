"""Decoding, in the loader's workers, the media that a pack holds as original bytes."""

from functools import cache

import numpy as np
import torch
from msgspec.structs import replace

from mmprep.errors import BadSample, RunError
from mmprep.format.compact import ORIGINAL, PixelRecipe, Resize
from mmprep.format.meta import DECODED, Member
from mmprep.format.records import Record, media_file
from mmprep.models.requirements import unmet
from mmprep.stream.pack import Pack

_ALIGN = 64
_DECODERS = ("av", "pillow", "scipy", "simplejpeg", "soundfile", "soxr")


def decoded(pack: Pack) -> Pack:
    """The pack as the decoded store would have given it: again one buffer."""
    _require_decoders(pack)
    from mmprep.media.compact import decode_original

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


def _require_decoders(pack: Pack) -> None:
    """Others would give other pixels than `encode` planned for, or none."""
    recipes = (item.recipe for item in pack.record.meta.media)
    tensors = (t for r in recipes if isinstance(r, PixelRecipe) for t in r.outputs.values())
    steps = (step for tensor in tensors for canvas in tensor.canvases for step in canvas)
    lacking = unmet(*_DECODERS)
    if not _has_lanczos() and any(isinstance(s, Resize) and s.resample == "lanczos" for s in steps):
        lacking = ", ".join(filter(None, [lacking, "torch>=2.12, for its Lanczos filter"]))
    if lacking:
        raise RunError(
            f"{pack.record.path} has compact media, whose decoding needs {lacking}; "
            "install that here, or encode again with --store decoded"
        )


@cache
def _has_lanczos() -> bool:
    pixels = torch.zeros((1, 8, 8, 3), dtype=torch.uint8, device="cpu").permute(0, 3, 1, 2)
    try:
        torch.nn.functional.interpolate(pixels, (4, 4), mode="lanczos", antialias=True)
    except (ValueError, NotImplementedError):
        return False
    return True


def _member(file: str, array: np.ndarray) -> Member:
    """Of an array that has no `.npy` header, and has passed its check."""
    return Member(file, array.shape, array.dtype.name, array.nbytes, 0)
