"""Conversations without their answers, in left-padded batches for `generate()`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from mmprep.errors import SettingsError
from mmprep.format.layouts import ModelInfo, Tiles
from mmprep.format.manifest import Source
from mmprep.format.meta import IGNORE, Document, MediaItem, TurnSpans
from mmprep.settings import suggest
from mmprep.stream.batches import token_types
from mmprep.stream.dataset import PackedDataset
from mmprep.stream.expand import DeviceMedia, expand_all
from mmprep.stream.pack import Pack, upload

_ANSWERS = ("last", "all")


@dataclass(frozen=True)
class Prompts:
    """One batch. Each list has an entry for each row."""

    inputs: dict[str, Any]
    """For `model.generate(**inputs)`."""
    answers: list[list[int]]
    """The ids of the reference answers, without their end markers."""
    ids: list[str]
    sources: list[str]
    extras: list[dict[str, Any]]
    """The records' further fields, such as other accepted answers."""

    def generated(self, output: Tensor) -> Tensor:
        """What `generate` returned, without the prompts."""
        return output[:, self.inputs["input_ids"].shape[1] :]


@dataclass(frozen=True)
class _Prompt:
    pack: Pack
    document: Document
    source: str
    ids: list[int]
    answer: list[int]
    media: list[MediaItem]


def prompt_batches(
    dataset: PackedDataset,
    batch_size: int = 8,
    *,
    answers: Literal["last", "all"] = "last",
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
    num_workers: int = 0,
) -> Iterator[Prompts]:
    """Each sample once, up to its last answer; or with `answers="all"`, once for each answer.

    Ranks get disjoint samples, but not equally many.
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
    loader = DataLoader(
        dataset.counted_once(), None, num_workers=num_workers, generator=torch.Generator()
    )
    sources = dataset.manifest.sources
    prompts = (own for pack in loader for own in _prompts(pack, sources, answers == "all"))
    groups = iter(lambda: list(islice(prompts, batch_size)), [])
    return (_batch(group, model, torch.device(device), dtype) for group in groups)


def _prompts(pack: Pack, sources: Sequence[Source], every: bool) -> Iterator[_Prompt]:
    meta, lengths = pack.record.meta, pack.tokens("padded_seqlens").tolist()
    rows = (pack.tokens(name).split(lengths) for name in ("input_ids", "labels"))
    for number, (document, tokens, labels) in enumerate(zip(meta.documents, *rows, strict=True)):
        if document.role == "rejected":
            continue
        ids, targets = tokens.tolist(), (labels != IGNORE).tolist()
        source = sources[pack.sources[number] if pack.sources else 0]
        # A skipped document has no targets, nor has an answer that is only there as context.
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
            yield _Prompt(pack, document, source.name, asked, answer, media)


def _require_own_encoding(document: Document, media: Sequence[MediaItem], model: ModelInfo) -> None:
    layout = model.media.get("image")
    tiles = [item.shape("pixels")[0] for item in media if item.kind == "image"]
    if isinstance(layout, Tiles) and layout.documents_key and tiles == [1]:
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
    width = max(len(prompt.ids) for prompt in prompts)
    rows = torch.zeros((2, len(prompts), width), dtype=torch.int64, device="cpu")
    rows[0] = model.pad_id
    for row, prompt in enumerate(prompts):
        rows[0, row, -len(prompt.ids) :] = torch.tensor(prompt.ids, device="cpu")
        rows[1, row, -len(prompt.ids) :] = 1
    ids, mask = upload(rows, device)
    inputs: dict[str, Any] = {"input_ids": ids, "attention_mask": mask}
    if model.mrope:
        inputs["mm_token_type_ids"] = token_types(ids, model)
    return Prompts(
        inputs | _media(prompts, model, device, dtype),
        [prompt.answer for prompt in prompts],
        [prompt.document.id for prompt in prompts],
        [prompt.source for prompt in prompts],
        [prompt.document.extra for prompt in prompts],
    )


def _media(
    prompts: Sequence[_Prompt], model: ModelInfo, device: torch.device, dtype: torch.dtype
) -> dict[str, Tensor]:
    items = [
        DeviceMedia(
            replace(meta, block=(row, *meta.block[1:])),
            {name: upload(prompt.pack.tensor(own), device) for name, own in meta.members.items()},
        )
        for row, prompt in enumerate(prompts)
        for meta in prompt.media
    ]
    tensors = expand_all(model.media, items, dtype)
    layouts = model.media.values()
    in_a_row = {own.values_key for own in layouts if isinstance(own, Tiles) and own.form == "row"}
    for key in in_a_row & tensors.keys():
        # Beam search repeats the first axis, so each prompt's tiles get a row, filled with zeros.
        counts = [0] * len(prompts)
        for item in items:
            if model.media[item.meta.kind].values_key == key:
                counts[item.meta.block[0]] += len(item.tensors["pixels"])
        tensors[key] = pad_sequence(list(tensors[key][0].split(counts)), batch_first=True)
    return tensors
