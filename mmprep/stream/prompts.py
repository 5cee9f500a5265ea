"""Conversations without their answers, in left-padded batches for `generate()`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.utils.data import DataLoader

from mmprep.errors import SettingsError
from mmprep.format.layouts.base import from_host, upload
from mmprep.format.manifest import Source
from mmprep.format.meta import IGNORE, Document, MediaItem, TurnSpans, first_difference
from mmprep.format.model import MROPE_FRACTIONS, ModelInfo, TokenArray
from mmprep.format.roles import GROUND_TRUTHS, PROMPT
from mmprep.models.isolation import batching_of
from mmprep.settings import suggest
from mmprep.stream.batches import token_types
from mmprep.stream.dataset import PackedDataset
from mmprep.stream.media import expand_all
from mmprep.stream.pack import Pack

_ANSWERS = ("last", "all")


@dataclass(frozen=True)
class Prompts:
    """One batch. Each list has an entry for each row."""

    inputs: dict[str, Any]
    """For `model.generate(**inputs)`."""
    answers: list[list[int]]
    """The ids of the reference answers, without their end markers. A bare prompt has none."""
    ids: list[str]
    sources: list[str]
    extras: list[dict[str, Any]]
    """The records' further fields, such as other accepted answers."""

    encoder_decoder: bool = False
    lengths: list[int] = field(default_factory=list)
    """The tokens of each prompt, without padding."""

    @property
    def ground_truths(self) -> list[Any]:
        """What each record says is right, for a reward. None where it says nothing."""
        return list(map(_ground_truth, self.extras))

    def generated(self, output: Tensor) -> Tensor:
        """What `generate` returned, without the prompts."""
        return output if self.encoder_decoder else output[:, self.inputs["input_ids"].shape[1] :]


def _ground_truth(extra: dict[str, Any]) -> Any:
    by_name = {key.lower(): value for key, value in extra.items()}
    if isinstance(reward := by_name.pop("reward_model", None), dict):  # verl
        by_name["reward_model"] = reward.get("ground_truth")
    return next((by_name[key] for key in GROUND_TRUTHS if by_name.get(key) is not None), None)


@dataclass(frozen=True)
class _Prompt:
    pack: Pack
    document: Document
    source: str
    ids: list[int]
    answer: list[int]
    media: list[MediaItem]
    arrays: dict[str, Tensor]
    """The family's own, as far as `ids` are the stored ones."""


def prompt_batches(
    dataset: PackedDataset,
    batch_size: int = 8,
    *,
    answers: Literal["last", "all"] = "last",
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
    num_workers: int = 0,
    once: bool = True,
) -> Iterator[Prompts]:
    """Each sample once, up to its last answer; or with `answers="all"`, once for each answer.

    Ranks get disjoint samples, but not equally many. For training, `once=False` takes the packs as
    the dataset gives them: in its epoch's order, from its position, and with their repeats.
    """
    model = dataset.manifest.model
    if answers not in _ANSWERS:
        raise SettingsError(f"unknown answers {answers!r}; {suggest(answers, _ANSWERS)}")
    if batch_size < 1:
        raise SettingsError(f"batch_size={batch_size} must be at least 1")
    if model.generation:
        raise SettingsError(f"{dataset.folder} holds generation data, which has no answers")
    if not dataset.media:
        raise SettingsError("the prompts would have bare placeholders; remove media=False")
    # With its own generator, or each pass would take a seed from the one that sampling uses.
    packs = dataset.counted_once() if once else dataset.with_sources()
    loader = DataLoader(packs, None, num_workers=num_workers, generator=torch.Generator())
    sources = dataset.manifest.sources
    prompts = (prompt for pack in loader for prompt in _prompts(pack, sources, answers == "all"))
    groups = iter(lambda: list(islice(prompts, batch_size)), [])
    return (_batch(group, model, torch.device(device), dtype) for group in groups)


def _prompts(pack: Pack, sources: Sequence[Source], every: bool) -> Iterator[_Prompt]:
    meta, lengths = pack.record.meta, pack.tokens("padded_seqlens").tolist()
    rows = (pack.tokens(name).split(lengths) for name in ("input_ids", "labels"))
    names = [array.name for array in sources[0].model.family_arrays]
    stored = {name: pack.tokens(name).split(lengths, -1) for name in names}
    for number, (document, tokens, labels) in enumerate(zip(meta.documents, *rows, strict=True)):
        if document.role in ("rejected", "undesirable") or number in pack.skipped:
            continue
        ids, targets = tokens.tolist(), (labels != IGNORE).tolist()
        source = sources[pack.sources[number] if pack.sources else 0]
        if document.role == PROMPT:
            length = int(pack.tokens("seqlens")[number])
            media = [item for item in meta.media if item.block[0] == number]
            arrays = {name: stored[name][number][..., :length] for name in names}
            yield _Prompt(pack, document, source.name, ids[:length], [], media, arrays)
        # An answer that is only there as context has no targets.
        turns = [
            turn
            for turn in document.turns
            if turn.role in ("assistant", "document")
            and any(targets[turn.content[0] : sum(turn.span)])
        ]
        for turn in turns if every else turns[-1:]:
            start = targets.index(True) if turn.role == "document" else turn.content[0]
            media = [m for m in meta.media if m.block[0] == number and m.block[1] < start]
            _require_own_encoding(document, media, source.model)
            asked = _asked(ids[:start], turn, source.model.prompt_ids)
            answer = ids[start : sum(turn.content)]
            same = first_difference(asked, ids[:start]) if names else 0
            arrays = {name: stored[name][number][..., :same] for name in names}
            yield _Prompt(pack, document, source.name, asked, answer, media, arrays)


def _require_own_encoding(document: Document, media: Sequence[MediaItem], model: ModelInfo) -> None:
    if not model.stands_alone(media):
        raise SettingsError(
            f"a prompt of sample {document.id!r} has one of its images, and {model.name} encodes a "
            'lone image otherwise than several; use answers="last", or pack with --exclude-ids'
        )


def _asked(before: list[int], turn: TurnSpans, header: list[int] | None) -> list[int]:
    """A template may ask with another header than it writes before an answer."""
    start = turn.span[0]
    # The span of an answer that opens the conversation also holds all that a template begins with.
    if turn.role == "document" or not header or not start:
        return before
    # The header's first token can have merged with the last of the turn before.
    merged = len(header) > 2 and before[start : start + len(header) - 1] == header[1:]
    return before[:start] + header[merged:]


def _batch(
    prompts: Sequence[_Prompt], model: ModelInfo, device: torch.device, dtype: torch.dtype
) -> Prompts:
    batching = batching_of(model)
    if batching.encoder_decoder:
        inputs = _for_encoder(prompts, model, device)
    else:
        inputs = _for_decoder(prompts, model, device)
        if model.mrope and batching.token_types:
            inputs.setdefault("mm_token_type_ids", token_types(inputs["input_ids"], model))
    return Prompts(
        inputs | _media(prompts, model, device, dtype),
        [prompt.answer for prompt in prompts],
        [prompt.document.id for prompt in prompts],
        [prompt.source for prompt in prompts],
        [prompt.document.extra for prompt in prompts],
        batching.encoder_decoder,
        [len(prompt.ids) for prompt in prompts],
    )


def _for_encoder(
    prompts: Sequence[_Prompt], model: ModelInfo, device: torch.device
) -> dict[str, Any]:
    """The decoder is given as much of its start, such as a language and a task, as all have."""
    ends = [prompt.document.turns[-1].span[0] for prompt in prompts]
    pairs = [(p.ids[:end], p.ids[end:]) for p, end in zip(prompts, ends, strict=True)]
    common = min(len(start) for _, start in pairs)
    inputs = {"decoder_input_ids": [start[:common] for _, start in pairs]} if common > 1 else {}
    if width := max(ends):
        inputs["input_ids"] = [ids + [model.pad_id] * (width - len(ids)) for ids, _ in pairs]
        inputs["attention_mask"] = [[1] * end + [0] * (width - end) for end in ends]
    return {name: from_host(rows, torch.int64, device) for name, rows in inputs.items()}


def _for_decoder(
    prompts: Sequence[_Prompt], model: ModelInfo, device: torch.device
) -> dict[str, Any]:
    width = max(len(prompt.ids) for prompt in prompts)
    rows = torch.zeros((2, len(prompts), width), dtype=torch.int64, device="cpu")
    rows[0] = model.pad_id
    for row, prompt in enumerate(prompts):
        rows[0, row, -len(prompt.ids) :] = torch.tensor(prompt.ids, device="cpu")
        rows[1, row, -len(prompt.ids) :] = 1
    ids, mask = upload(rows, device)
    inputs: dict[str, Any] = {"input_ids": ids, "attention_mask": mask}
    for array in (array for array in model.family_arrays if array != MROPE_FRACTIONS):
        padded = [_padded(p.arrays[array.name], array, len(p.ids), width) for p in prompts]
        inputs[array.name] = upload(torch.stack(padded, -2), device)
    return inputs


def _padded(stored: Tensor, array: TokenArray, length: int, width: int) -> Tensor:
    """On the left to `width`. A header that was not stored goes on from the text before it."""
    values = torch.full(array.shape(width), array.padding or 0, dtype=torch.int64, device="cpu")
    start, known = width - length, stored.shape[-1]
    values[..., start : start + known] = stored
    if array.padding is None and known:
        values[..., start + known :] = stored.max() + 1 + torch.arange(length - known, device="cpu")
    elif known:
        values[..., start + known :] = stored[..., -1:]
    return values


def _media(
    prompts: Sequence[_Prompt], model: ModelInfo, device: torch.device, dtype: torch.dtype
) -> dict[str, Tensor]:
    width, tensors = max(len(prompt.ids) for prompt in prompts), dict[str, Tensor]()
    rows = [
        [
            p.pack.media(
                replace(m, block=(row, m.block[1] + width - len(p.ids), m.block[2])), device
            )
            for m in p.media
        ]
        for row, p in enumerate(prompts)
    ]
    conflict = model.conflict([prompt.media for prompt in prompts])
    for key, layout in {layout.values_key: layout for layout in model.media.values()}.items():
        kinds = [kind for kind in model.media if model.media[kind].values_key == key]
        sharing = [[item for item in items if item.meta.kind in kinds] for items in rows]
        if not (items := [item for row in sharing for item in row]):
            continue
        if kinds[0] in model.features:
            raise SettingsError(
                "these shards hold precomputed features, which give no prompts; pack the samples "
                "that `mmprep precompute` was given"
            )
        if conflict := conflict or layout.prompt_conflict([item.meta for item in items]):
            raise SettingsError(
                f"{model.name} cannot take {conflict} in one batch; use batch_size=1"
            )
        if not (expanded := layout.expand_rows(sharing, width, dtype)):
            expanded = expand_all(model.media, items, dtype)
            expanded[key] = layout.by_prompt(expanded[key], sharing)
        tensors |= expanded
    return tensors
