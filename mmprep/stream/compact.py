"""Decoding, in the loader's workers, the media that a pack holds as original bytes."""

from functools import cache

import torch
from msgspec.structs import replace

from mmprep.errors import BadSample, RunError
from mmprep.format.compact import ORIGINAL, PixelRecipe, Resize
from mmprep.format.meta import DECODED
from mmprep.format.records import Record
from mmprep.models.requirements import unmet
from mmprep.stream.pack import Pack

_DECODERS = ("av", "pillow", "scipy", "simplejpeg", "soundfile", "soxr")


def decoded(pack: Pack) -> Pack:
    """The pack as the decoded store would have given it: again one buffer."""
    _require_decoders(pack)
    from mmprep.media.compact import decode_original

    shard, meta, items, media = pack.record.path, pack.record.meta, [], []
    for item in meta.media:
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
        items.append(item)
        media.append(tensors)
    tokens = {name: pack.tensor(member).numpy() for name, member in meta.members.items()}
    return Pack.of(Record(shard, pack.record.offset, replace(meta, media=items), {}), tokens, media)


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
