"""Packs become a model's inputs."""

import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import nn

from mmprep.errors import SettingsError
from mmprep.format.layouts.features import NO_TRANSFORM
from mmprep.format.manifest import LOSS_WEIGHTS
from mmprep.format.model import NO_CHAT
from mmprep.format.roles import PROMPT
from mmprep.models.isolation import batching_of, batching_with
from mmprep.settings import suggest
from mmprep.stream.batches import TRAINERS, RankRow, count, encoder_decoder
from mmprep.stream.batching import (
    can_pack,
    require_harmless_dummies,
    require_one_batch,
    require_short_row,
)
from mmprep.stream.dataset import PackedDataset
from mmprep.stream.documents import BatchDocuments, require_plain, with_shifted_labels
from mmprep.stream.features import as_arguments, inner_model, stored_features
from mmprep.stream.generation import CAPTION_DROPOUT, GenerationBatches
from mmprep.stream.media import EncoderBatch, encoder_batches
from mmprep.stream.pack import Pack
from mmprep.stream.parallel.splits import Split
from mmprep.stream.preset_batches import PRESET_TRAINERS
from mmprep.stream.reader import PackReader, StreamedSample
from mmprep.stream.row import Row, document_targets
from mmprep.stream.transform import MediaTransform, SeededTransform
from mmprep.stream.trial import stays_apart

_MEANS = ("token", "sample")

Packs = Pack | StreamedSample | Sequence[Pack | StreamedSample]


class Collator:
    """Moves packs to `device` while they are small, and normalises and patchifies them there.

    Call it in the training loop. As a `collate_fn` it would run in the DataLoader's workers,
    which cannot use the GPU. All ranks of a sequence-parallel group must give it the same packs.

    A model that would not keep packed documents apart gets padded rows. Given the `model` itself,
    on `device`, the collator tries whether it does with its kernels, and packs if so.

    For samples that webdataset, wids or Energon stream, `dataset` is the path of their manifest.
    With `per_document`, a batch says its `documents`, for losses such as DPO's and KTO's. Without
    it, preference pairs get a warning, or with `plain_loss` are refused.
    """

    def __init__(
        self,
        dataset: PackedDataset | str | os.PathLike[str],
        *,
        trainer: str = "hf",
        device: str | torch.device = "cpu",
        dtype: torch.dtype = torch.float32,
        split: str | None = None,
        sp_size: int = 1,
        sp_rank: int = 0,
        ulysses_size: int = 1,
        tp_size: int = 1,
        mean: str = "token",
        dummy_media: bool = False,
        collapse: bool = False,
        caption_dropout: float | None = None,
        media_transform: MediaTransform | None = None,
        model: nn.Module | None = None,
        per_document: bool = False,
        plain_loss: bool = False,
    ) -> None:
        for name, value, valid in (("trainer", trainer, TRAINERS), ("mean", mean, _MEANS)):
            if value not in valid:
                raise SettingsError(f"unknown {name} {value!r}; {suggest(value, valid)}")
        if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise SettingsError(f"dtype={dtype!r} is no floating-point type; try torch.bfloat16")
        if split is None and (sp_size, sp_rank, ulysses_size) != (1, 0, 1):
            raise SettingsError('sp_size, sp_rank and ulysses_size need a split, such as "zigzag"')
        if tp_size < 1:
            raise SettingsError(f"tp_size={tp_size} must be at least 1")
        if tp_size > 1 and trainer == "padded":
            raise SettingsError('trainer="padded" gives rows of any length; remove tp_size')
        shards = PackReader(dataset) if isinstance(dataset, str | os.PathLike) else dataset
        self.folder, self.manifest = shards.folder, shards.manifest
        self.model, self.per_document = self.manifest.model, per_document
        self.trainer, self.device, self.dtype = trainer, torch.device(device), dtype
        self.split = None if split is None else Split(split, sp_size, sp_rank, ulysses_size)
        self.per_sample, self.dummy_media = mean == "sample", dummy_media
        self.collapse, self._plain_loss = collapse, plain_loss
        self._features = stored_features(self.model)
        self._embeddings = self._require_features(model, media_transform)
        self._transform = None
        if media_transform is not None:
            self._transform = SeededTransform(media_transform, self.model)
        self._require_collapsible()
        self._generation = self._for_generator(shards, caption_dropout)
        self._weighted = LOSS_WEIGHTS in self.manifest.requires
        self._require_kernel()
        self._require_loss(shards)
        self._batching = (
            batching_of(self.model) if model is None else batching_with(self.model, model)
        )
        trial = None if model is None else partial(self._stays_apart, model)
        self.packed = can_pack(self.manifest, self._batching, trainer, bool(split), tp_size, trial)
        """Whether documents share a row."""
        self._row_multiple = self._require_alignment(tp_size)
        self._multiple = math.lcm(self.manifest.align, self._row_multiple)

    def _require_features(
        self, model: nn.Module | None, media_transform: MediaTransform | None
    ) -> nn.Module | None:
        """Gives the model's table of embeddings, for shards that hold features."""
        if not self._features:
            return None
        if media_transform is not None:
            raise SettingsError(NO_TRANSFORM)
        if self.collapse or self.trainer not in ("hf", "padded"):
            raise SettingsError(
                f"{self.folder} holds precomputed features, which only transformers' own models "
                "take; remove trainer and collapse"
            )
        inner = None if model is None else inner_model(model)
        return None if inner is None else inner.get_input_embeddings()

    def _for_generator(
        self, shards: PackedDataset | PackReader, dropout: float | None
    ) -> GenerationBatches | None:
        if not self.model.generation:
            if dropout is not None:
                raise SettingsError("caption_dropout is for the shards of `encode --generate`")
            return None
        media, subset = True, "train"
        if not isinstance(shards, PackReader):
            media, subset = shards.media, shards.subset
        if self.split or self.trainer != "hf" or self.per_document or not media:
            raise SettingsError(
                f"{self.folder} holds generation data, which is given whole, as named tensors; "
                "remove split, trainer, per_document and media=False"
            )
        if dropout is None:
            dropout = CAPTION_DROPOUT if subset == "train" else 0
        if not 0 <= dropout <= 1:
            raise SettingsError(f"caption_dropout={dropout} must be from 0 to 1")
        return GenerationBatches(self.model.generation, self.device, self.dtype, dropout)

    def _require_collapsible(self) -> None:
        if self.collapse and self.split:
            raise SettingsError(
                "a model that takes collapsed placeholders expands the row before it can split it; "
                "remove split, or collapse"
            )
        if self.collapse and self.model.template == NO_CHAT:
            raise SettingsError(f"{self.model.name} takes its processor's own ids; remove collapse")
        positions = any(array.padding is None for array in self.model.document_arrays)
        if self.collapse and (positions or self.model.generation):
            why = "has no placeholders" if self.model.generation else "positions each placeholder"
            raise SettingsError(f"the data for {self.model.name} {why}; remove collapse")

    def _require_kernel(self) -> None:
        if not self.split:
            return
        if self.trainer == "padded":
            raise SettingsError('trainer="padded" takes no split; use trainer="hf"')
        if "megatron" in self.trainer and (self.split.name, self.split.ulysses) != ("zigzag", 1):
            raise SettingsError(
                'Megatron takes split="zigzag" over the whole context-parallel group, '
                "whatever its cp_comm_type; give that, without ulysses_size"
            )

    def _require_loss(self, shards: PackedDataset | PackReader) -> None:
        if not self.per_document:
            held_out = not isinstance(shards, PackReader) and shards.subset == "validation"
            # Prompts have no targets, so they do no harm to the loss of held-out samples.
            roles = self.manifest.roles_in(held_out)
            require_plain(
                (roles - {PROMPT} or roles) if held_out else roles, self.folder, self._plain_loss
            )
        takes_weights = self.trainer in ("hf", "padded") or "megatron" in self.trainer
        if (self.per_document or self._weighted) and not takes_weights:
            raise SettingsError(
                f"trainer={self.trainer!r} learns all its labels alike; remove per_document, and "
                "prepare the shards without loss weights"
            )

    def _stays_apart(self, model: nn.Module) -> bool:
        def packed(row: Row) -> dict[str, Any]:
            return TRAINERS["hf"](RankRow(row, self.model, False, None, row, self._batching))

        return stays_apart(model, self.model, packed, self.device, self.dtype)

    def _require_alignment(self, tp_size: int) -> int:
        """Returns what the length of a row must be a multiple of."""
        align, seq_len = self.manifest.align, self.manifest.seq_len
        document, row, user = 1, tp_size, [f"tp_size={tp_size}"] * (tp_size > 1)
        if self.split:
            document = self.split.document_multiple
            row *= math.lcm(document, self.split.size)
            user.insert(0, f"split={self.split.name!r} over {self.split.size} ranks")
        if align % document or seq_len % row:
            fix = f"--align {document if document > 1 else row}"
            if seq_len % row:
                fix += f" --seq-len {seq_len + -seq_len % row}"
            raise SettingsError(
                f"{self.folder} has --align {align} and --seq-len {seq_len}, but "
                f"{' with '.join(user)} needs multiples of {document} and {row}; "
                f"pack again with {fix}, which decodes nothing"
            )
        return row

    def count(self, packs: Packs) -> int:
        """The unsplit row's targets, or its documents if `mean="sample"`, without collating it."""
        return count(document_targets(self._listed(packs)), self.per_sample)

    @cached_property
    def _reader(self) -> PackReader:
        return PackReader(self.folder)

    def _listed(self, packs: Packs) -> list[Pack]:
        listed = packs if isinstance(packs, Sequence) else [packs]
        if not listed or not all(isinstance(pack, Pack | Mapping) for pack in listed):
            raise SettingsError(
                "give the collator a pack of a PackedDataset or a list of them, as from a "
                "DataLoader with batch_size=None or collate_fn=list; or likewise streamed samples"
            )
        return [pack if isinstance(pack, Pack) else self._reader(pack) for pack in listed]

    def __call__(self, packs: Packs) -> dict[str, Any]:
        """A list of B packs becomes one row of B·T tokens."""
        packs = self._listed(packs)
        if self._generation:
            return self._generation(packs)
        if not self.per_document:
            # Older manifests do not say that they hold pairs.
            roles = {document.role for pack in packs for document in pack.record.meta.documents}
            require_plain(roles - {PROMPT}, self.folder, self._plain_loss)
        row = Row.join(packs, self.model, self.device)
        if row.weights is not None and not self._weighted:
            raise SettingsError(
                "this pack has loss weights, and the collator's dataset has none; make a Collator "
                "for its own"
            )
        encoders = encoder_batches(packs, self.model, self._transform)
        self._require_divisible(row)
        # With "padded", the user asks for a batch as the model's own processor pads it.
        if not (self.model.alone and self.trainer == "padded"):
            require_one_batch(packs, self.model)
        if self.split or self.dummy_media:
            require_harmless_dummies(encoders, self.model)
        spans = sorted(
            span for encoder in encoders for _, item in encoder.items for span in item.spans
        )
        if not self.split:
            if self.dummy_media:
                row, more = self._with_dummies(
                    row, [encoder for encoder in encoders if not encoder.items]
                )
                spans += more
            else:
                encoders = [encoder for encoder in encoders if encoder.items]
        if self.packed and self.trainer == "hf":
            require_short_row(sum(row.padded_lengths), self._batching, self.model)
        shown = row.collapsed(spans) if self.collapse else row
        rank_row = RankRow(
            shown, self.model, self.per_sample, self.split, row, self._batching, self.dtype
        )
        if self.trainer in PRESET_TRAINERS:
            return TRAINERS[self.trainer](replace(rank_row, encoders=encoders, spans=spans))
        batch = self._tokens(rank_row, packs)
        if self.per_document or self._weighted:
            batch = with_shifted_labels(batch, rank_row)
        if self.per_document:
            batch["documents"] = BatchDocuments.of(packs, rank_row, batch, not self._transform)
        routes, padded = {}, () if self.packed else shown.lengths
        if self.collapse:
            batch["placeholder_lengths"] = row.upload(np.array([n for _, _, n in spans if n]))
        # A stage without media still has the dummies' tokens, so that all stages see one row.
        for encoder in encoders if all(pack.has_media for pack in packs) else ():
            if self.split:
                tensors, routes[encoder.kind] = encoder.share(
                    row.starts(), rank_row.token_index, self.split.rank, self.device, self.dtype
                )
            else:
                tensors = encoder.tensors(encoder.items, self.device, self.dtype, padded)
            batch |= tensors
        if not self.split:
            return as_arguments(batch, self._features, self._embeddings)
        return (
            batch
            | {"media_routes": routes}
            | ({"features": self._features} if self._features else {})
        )

    def _tokens(self, rank_row: RankRow, packs: Sequence[Pack]) -> dict[str, Any]:
        if not self._batching.encoder_decoder:
            return TRAINERS[self.trainer if self.packed else "padded"](rank_row)
        answers = (d.turns[-1] for pack in packs for d in pack.record.meta.documents)
        return encoder_decoder(rank_row, [turn.span[0] for turn in answers])

    def _require_divisible(self, row: Row) -> None:
        """Packs may come from another folder, and a split would lose what it cannot divide."""
        document = self.split.document_multiple if self.split else 1
        if math.gcd(*row.padded_lengths) % document or sum(row.padded_lengths) % self._row_multiple:
            raise SettingsError(
                "this pack has another --align or --seq-len than the collator's dataset; "
                "make a Collator for its own"
            )

    def _with_dummies(
        self, row: Row, idle: Sequence[EncoderBatch]
    ) -> tuple[Row, list[tuple[int, int, int]]]:
        """Their placeholders form a document without targets, which no other attends to.

        Also gives their spans.
        """
        arrays, spans = defaultdict[str, list[int]](list), []
        for encoder in idle:
            dummy = encoder.dummy_tokens()
            start = len(arrays["input_ids"]) + dummy["input_ids"].index(encoder.layout.token_id)
            for run in encoder.dummy_runs():
                spans.append((len(row.lengths), start, run))
                start += run
            for name, values in dummy.items():
                arrays[name] += values
        ids = arrays.pop("input_ids", [])
        return row.with_dummies(ids, self._multiple, **arrays) if ids else row, spans
