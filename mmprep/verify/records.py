"""What holds for one pack or one encoded sample as a whole."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

from mmprep.format.manifest import EncodeManifest, PackManifest
from mmprep.format.meta import Document, Meta, vision_patches
from mmprep.format.model import ModelInfo, TokenArray
from mmprep.settings import flag
from mmprep.verify.documents import document_problems
from mmprep.verify.walk import Arrays


def describe(document: Document) -> str:
    role = f", {document.role}" if document.role else ""
    return f"id {document.id}{role}, {document.source}:{document.record}"


def encoded_problems(meta: Meta, arrays: Arrays, manifest: EncodeManifest) -> Iterator[str]:
    length = arrays["input_ids"].size if "input_ids" in arrays else 0
    if len(meta.documents) != 1 or not length:
        yield f"it has {len(meta.documents)} documents and {length} tokens"
    elif problems := _misshapen(arrays, _shapes(manifest.model.document_arrays, length)):
        yield from problems
    else:
        yield from _each_document(meta, arrays, [length], [length], [manifest.model])


def pack_problems(meta: Meta, arrays: Arrays, manifest: PackManifest) -> Iterator[str]:
    size, count = manifest.seq_len, len(meta.documents)
    shapes = _shapes(manifest.model.row_arrays, size)
    shapes |= {"seqlens": (count,), "padded_seqlens": (count,)}
    if problems := _misshapen(arrays, shapes):
        yield from problems
        return
    yield from _limit_problems(meta, manifest)
    if not is_paired(meta.documents):
        yield "the two documents of a pair do not lie side by side"
    lengths, padded = arrays["seqlens"].tolist(), arrays["padded_seqlens"].tolist()
    if manifest.align < 1 or any(room % manifest.align for room in padded):
        yield f"a padded length is no multiple of --align {manifest.align}"
    if sum(padded) != size:
        yield f"the padded lengths sum to {sum(padded)}, not to --seq-len {size}"
    elif not all(0 < length <= room for length, room in zip(lengths, padded, strict=True)):
        yield "a length is not from 1 to its padded length"
    else:
        tokens = {name: arrays[name] for name in shapes if not name.endswith("seqlens")}
        models = [manifest.model, *(source.model for source in manifest.sources[1:])]
        yield from _each_document(meta, tokens, lengths, padded, models)


def is_paired(documents: Sequence[Document]) -> bool:
    """Whether each chosen document is followed by its rejected one, and only those are."""
    chosen = [(n + 1, d.group) for n, d in enumerate(documents) if d.role == "chosen"]
    return chosen == [(n, d.group) for n, d in enumerate(documents) if d.role == "rejected"]


def count_samples(documents: Sequence[Document]) -> int:
    return sum(document.role != "rejected" for document in documents)


def _shapes(arrays: Sequence[TokenArray], tokens: int) -> dict[str, tuple[int, ...]]:
    return {array.name: array.shape(tokens) for array in arrays}


def _misshapen(arrays: Arrays, shapes: dict[str, tuple[int, ...]]) -> list[str]:
    return [
        f"it has no {name}.npy of shape {list(shape)}"
        for name, shape in shapes.items()
        if name not in arrays or arrays[name].shape != shape
    ]


def _limit_problems(meta: Meta, manifest: PackManifest) -> Iterator[str]:
    taken = {
        "documents_per_pack": len(meta.documents),
        "media_per_pack": len(meta.media),
        "patches_per_pack": vision_patches(meta.media),
    }
    for name, amount in taken.items():
        if (most := manifest.settings.get(name)) and amount > most:
            yield f"{amount} exceed {flag(name)} {most}"
    if manifest.layout == "rows" and (samples := count_samples(meta.documents)) > 1:
        yield f"it has {samples} samples, but the layout is rows"


def _each_document(
    meta: Meta, tokens: Arrays, lengths: list[int], padded: list[int], models: list[ModelInfo]
) -> Iterator[str]:
    media = defaultdict(list)
    for number, item in enumerate(meta.media):
        media[item.block[0]].append((number, item))
    if list(media) != sorted(media) or not all(0 <= n < len(lengths) for n in media):
        yield "its media do not follow the order of its documents"
    for n, (document, end) in enumerate(zip(meta.documents, accumulate(padded), strict=True)):
        own = {name: values[..., end - padded[n] : end] for name, values in tokens.items()}
        for problem in document_problems(document, own, lengths[n], media[n], models):
            yield f"document {n} ({describe(document)}): {problem}"
