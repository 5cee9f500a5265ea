"""`--against-processor`: stored documents beside what transformers makes of their samples."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import torch
from msgspec import structs
from torch import Tensor

from mmprep import storage
from mmprep.format.manifest import EncodeManifest, PackManifest
from mmprep.format.media_store import MediaFinder
from mmprep.format.meta import Document, first_difference
from mmprep.format.model import FRACTION, MROPE_FRACTIONS, NO_CHAT, ModelInfo
from mmprep.format.records import Record
from mmprep.format.roles import PROMPT
from mmprep.jobs.progress import Progress
from mmprep.models.family import Incomparable
from mmprep.models.isolation import batching_of
from mmprep.sample import Media, Sample, Text, Turn
from mmprep.stream.batches import token_types
from mmprep.stream.compact import decoded
from mmprep.stream.media import encoder_batches
from mmprep.stream.pack import Pack
from mmprep.verify.files import Fault
from mmprep.verify.processor.origins import TracedSample, trace
from mmprep.verify.processor.reference import ReferenceProcessor, require_processor
from mmprep.verify.records import describe
from mmprep.verify.tars import DrawnDocument

_TOKEN_TYPES = "mm_token_type_ids"


@dataclass
class Parity:
    drawn: int
    faults: list[Fault] = field(default_factory=list)
    compared: int = 0
    differing: int = 0
    media_only: dict[str, list[str]] = field(default_factory=dict)
    skipped: dict[str, list[str]] = field(default_factory=dict)
    """These two hold the documents, by the reason."""

    def lines(self) -> Iterator[str]:
        line = f"compared {self.compared:,} of {self.drawn:,} drawn document(s) with the processor"
        yield f"{line}: {self.differing:,} differ" if self.compared else line
        for what, reasons in (("by media alone", self.media_only), ("not compared", self.skipped)):
            for reason, names in reasons.items():
                yield f"  {len(names):,} {what}, such as {names[0]}: {reason}"


def compare_with_processor(
    folder: str,
    manifest: EncodeManifest | PackManifest,
    drawn: Sequence[DrawnDocument],
    inputs: Sequence[str] = (),
    checkpoint: str | None = None,
    progress: Progress | None = None,
) -> Parity:
    """`inputs` are outputs of earlier stages, and `checkpoint` the model, where they lie now."""
    parity, progress = Parity(len(drawn)), progress or Progress()
    wanted = {(entry.document.source, entry.document.record) for entry in drawn}
    origins, missing = trace(folder, manifest, wanted, inputs)
    load = cache(lambda name, family, added: ReferenceProcessor(checkpoint or name, family, added))
    has_cuts = isinstance(manifest, PackManifest) and manifest.cuts.samples > 0
    progress.start("compare", len(drawn), 0, "documents")
    try:
        for entry in drawn:
            name, found = (
                describe(entry.document),
                origins[entry.document.source, entry.document.record],
            )
            try:
                if not found:
                    lost = " and ".join(missing) or "its sample"
                    raise Incomparable(f"{lost} cannot be found; name it with --input DIR")
                uncut = [origin for origin in found if entry.length in origin.lengths]
                if has_cuts and not uncut:
                    raise Incomparable("--overlong has cut it; verify the encoded folder instead")
                problems, why = _closest(folder, manifest.model, entry, uncut or found, load)
            except Incomparable as reason:
                parity.skipped.setdefault(str(reason), []).append(name)
            else:
                parity.compared += 1
                parity.differing += bool(problems)
                if why:
                    parity.media_only.setdefault(why, []).append(name)
                parity.faults += [
                    Fault(entry.file, f"document {entry.number} ({name}): {problem}", entry.key)
                    for problem in problems
                ]
            progress.advance(1)
    finally:
        progress.stop()
    return parity


def _closest(
    folder: str,
    model: ModelInfo,
    drawn: DrawnDocument,
    origins: Sequence[TracedSample],
    load: Callable[[str, str, tuple[str, ...]], ReferenceProcessor],
) -> tuple[list[str], str | None]:
    """A mixture may hold one record under several settings, and a pack does not say which."""
    results, refusals = [], []
    for origin in origins:
        try:
            require_processor(origin.encoded)
            info = origin.encoded.model
            added = tuple(sorted(info.added_tokens, key=info.added_tokens.__getitem__))
            reference = load(info.name, info.family, added)
            results.append(_compare(folder, model, drawn, origin, reference))
        except Incomparable as reason:
            refusals.append(reason)
    if refusals and all(problems for problems, _ in results):
        raise refusals[0]
    return min(results, key=lambda result: (len(result[0]), result[1] is not None))


def _compare(
    folder: str,
    model: ModelInfo,
    drawn: DrawnDocument,
    origin: TracedSample,
    reference: ReferenceProcessor,
) -> tuple[list[str], str | None]:
    """The differences, and why the ids were left out of it, if they were."""
    turns = _turns_of(origin.sample, drawn.document)
    if turns[0].role == "document" and origin.encoded.settings.get("page_images") is not None:
        raise Incomparable("the processor has no --page-images")
    parts = [part for turn in turns for part in turn.content]
    texts = [part.text for part in parts if isinstance(part, Text)]
    media = [part for part in parts if isinstance(part, Media)]
    if origin.encoded.model.template == NO_CHAT:
        return list(_exchange_differences(folder, model, drawn, turns, origin, reference)), None
    why = reference.why_other_ids(turns, origin.encoded, texts)
    if len(texts) + len(media) < len(parts):
        why = why or "the processor writes no boxes or points"
    if why:
        if not media:
            raise Incomparable(f"it has no media, and {why}")
        turns = [Turn("user", [*media, Text("?")])]
    pack = _read(folder, drawn)
    items = pack.record.meta.media
    if (count := len(items) - sum(item.with_sound for item in items)) != len(media):
        return [f"it has {count} media item(s), but its sample has {len(media)}"], why
    expected = reference.process(origin.sample, turns, items, origin.encoded)

    problems = list(_media_differences(pack, model, expected, reference, None if why else drawn))
    if not why:
        extent = _extent(pack, drawn)
        if problem := _id_difference(pack.tokens("input_ids")[extent], expected["input_ids"][0]):
            problems.insert(0, problem)
            return problems, why
        if model.mrope:
            ours = pack.tokens("mrope_position_ids")[:, extent].double()
            if MROPE_FRACTIONS in model.family_arrays:
                ours += pack.tokens(MROPE_FRACTIONS.name)[:, extent] * FRACTION
            problems += _difference("M-RoPE positions", ours, reference.positions(expected), 0.01)
        problems += _array_differences(pack, model, expected, extent)
    return problems, why


def _turns_of(sample: Sample, document: Document) -> list[Turn]:
    if document.role == PROMPT:
        return sample.as_prompt().messages
    if document.answer is None:
        return sample.documents()[document.role if sample.chosen else None]
    answers = [n for n, turn in enumerate(sample.messages) if turn.role == "assistant"]
    return sample.messages[: answers[document.answer] + 1]


def _extent(pack: Pack, drawn: DrawnDocument) -> slice:
    start = int(pack.tokens("padded_seqlens")[: drawn.number].sum()) if drawn.number else 0
    return slice(start, start + drawn.length)


def _array_differences(
    pack: Pack, model: ModelInfo, expected: dict[str, Any], extent: slice
) -> Iterator[str]:
    arrays = {array.name: pack.tokens(array.name)[..., extent] for array in model.family_arrays}
    if model.mrope and batching_of(model).token_types:
        arrays.setdefault(_TOKEN_TYPES, token_types(pack.tokens("input_ids")[extent], model))
    for name in arrays.keys() & expected.keys():
        theirs = (
            torch.as_tensor(expected[name]).squeeze(-2).long()[..., : extent.stop - extent.start]
        )
        yield from _difference(name, arrays[name], theirs, 0)


def _exchange_differences(
    folder: str,
    model: ModelInfo,
    drawn: DrawnDocument,
    turns: Sequence[Turn],
    origin: TracedSample,
    reference: ReferenceProcessor,
) -> Iterator[str]:
    """The processor makes the prompt, and the tokenizer the answer."""
    pack, answering = _read(folder, drawn), drawn.document.turns[-1]
    *question, answer = ("".join(p.text for p in t.content if isinstance(p, Text)) for t in turns)
    media = [part for turn in turns for part in turn.content if isinstance(part, Media)]
    prompt, extent = answering.span[0], _extent(pack, drawn)
    ids = pack.tokens("input_ids")[extent]
    text = "".join(question).strip("\n") if prompt else None
    expected = reference.ask(text, media, pack.record.meta.media, origin.encoded)
    yield from _media_differences(pack, model, expected, reference, drawn)
    if prompt:
        # A decoder's prompt lacks what the tokenizer ends a text with.
        theirs = expected["input_ids"][0]
        theirs = theirs if batching_of(model).encoder_decoder else reference.unended(theirs)
        if problem := _id_difference(ids[:prompt], theirs):
            yield problem
        yield from _array_differences(
            pack, model, expected, slice(extent.start, extent.start + prompt)
        )
    said = ids[answering.content[0] : sum(answering.content)]
    problems = [_id_difference(said, reference.tokens(space + answer)) for space in ("", " ")]
    if all(problems):
        yield f"in the answer, {problems[0]}"


def _read(folder: str, drawn: DrawnDocument) -> Pack:
    """As the loader gives it, but with the media of this document alone."""
    record = Record.read(path := storage.join(folder, drawn.file), drawn.offset, drawn.head_size)
    media = [item for item in record.meta.media if item.block[0] == drawn.number]
    tensors = map(partial(MediaFinder.beside(path).tensors, record), media)
    own = replace(record, meta=structs.replace(record.meta, media=media))
    return decoded(Pack.of(own, record.tokens, list(tensors)))


def _id_difference(ours: Tensor, theirs: Tensor) -> str | None:
    a, b = ours.tolist(), theirs.tolist()
    if a == b:
        return None
    at = first_difference(a, b)
    return (
        f"input_ids differ from the processor's at token {at}: {a[at : at + 5]} of {len(a)} "
        f"tokens, against {b[at : at + 5]} of {len(b)}"
    )


def _media_differences(
    pack: Pack,
    model: ModelInfo,
    expected: dict[str, Any],
    reference: ReferenceProcessor,
    drawn: DrawnDocument | None,
) -> Iterator[str]:
    """By the collator's own route. Without `drawn`, the processor was given another text."""
    given = {"input_ids", "attention_mask", *(array.name for array in model.family_arrays)}
    given |= {_TOKEN_TYPES} if model.mrope else set()
    # An item's document is the only one here, and a mask of the text follows the processor's.
    alone = [drawn.length if drawn else expected["input_ids"].shape[1]]
    for encoder in encoder_batches([pack], model):
        items = [(p, structs.replace(m, block=(0, *m.block[1:]))) for p, m in encoder.items]
        tensors = encoder.tensors(items, torch.device("cpu"), torch.float32, alone) if items else {}
        given |= tensors.keys()
        for key, ours in tensors.items():
            if not drawn and getattr(ours, "shape", ())[1:2] == (alone[0],) and "mask" in key:
                continue  # It follows the text.
            if key in expected:
                ours, theirs = torch.as_tensor(ours), torch.as_tensor(expected[key])
                yield from _difference(key, ours, theirs, encoder.layout.tolerance)
            else:
                yield f"the processor gives no {key}"
    for key in sorted(expected.keys() - given):
        if reference.is_needed(key):
            yield f"the processor gives {key}, which the model reads, and the collator does not"


def _difference(key: str, ours: Tensor, theirs: Tensor, tolerance: float) -> Iterator[str]:
    if theirs.ndim == ours.ndim + 1:  # A model may take tiles with or without an image axis.
        theirs = theirs.flatten(0, 1)
    elif ours.ndim == theirs.ndim == 5 and len(ours) == 1:  # Or with a row for each video.
        theirs = theirs.flatten(0, 1)[None]
    if ours.shape != theirs.shape:
        yield f"{key}: the shape is {list(ours.shape)}, but the processor's {list(theirs.shape)}"
    elif ours.numel() and not (most := float((ours * 1.0 - theirs * 1.0).abs().max())) <= tolerance:
        yield f"{key}: the values differ from the processor's by up to {most:.3g}"
