"""Packs become a model's inputs."""

import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from mmprep.errors import SettingsError
from mmprep.format.batching import OBSTACLES
from mmprep.models.isolation import batching_of, batching_with
from mmprep.settings import suggest
from mmprep.stream.batches import TRAINERS, RankRow, count, encoder_decoder
from mmprep.stream.dataset import PackedDataset
from mmprep.stream.generation import CAPTION_DROPOUT, GenerationBatches
from mmprep.stream.media import EncoderBatch, encoder_batches
from mmprep.stream.pack import Pack
from mmprep.stream.parallel.splits import Split
from mmprep.stream.row import Row, document_targets
from mmprep.stream.transform import MediaTransform, SeededTransform
from mmprep.stream.trial import stays_apart

_MEANS = ("token", "sample")
_WORTH_TRYING = ("untried", "recurrent")
_KERNELS = (
    ", which takes kernels that go by seq_idx and cu_seqlens (causal-conv1d, with "
    "flash-linear-attention or mamba-ssm)"
)


class Collator:
    """Moves packs to `device` while they are small, and normalises and patchifies them there.

    Call it in the training loop. As a `collate_fn` it would run in the DataLoader's workers,
    which cannot use the GPU. All ranks of a sequence-parallel group must give it the same packs.

    A model that would not keep packed documents apart gets padded rows. Given the `model` itself,
    on `device`, the collator tries whether it does with its kernels, and packs if so.
    """

    def __init__(
        self,
        dataset: PackedDataset,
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
        self.model = dataset.manifest.model
        self.trainer, self.device, self.dtype = trainer, torch.device(device), dtype
        self.split = None if split is None else Split(split, sp_size, sp_rank, ulysses_size)
        self.per_sample, self.dummy_media = mean == "sample", dummy_media
        self.collapse = collapse
        self._transform = None
        if media_transform is not None:
            self._transform = SeededTransform(media_transform, self.model)
        self._require_collapsible()
        self._generation = self._for_generator(dataset, caption_dropout)
        self._require_kernel()
        self._batching = batching_of(self.model)
        self.packed = self._can_pack(dataset, model, tp_size)
        """Whether documents share a row."""
        self._row_multiple = self._require_alignment(dataset, tp_size)
        self._multiple = math.lcm(dataset.manifest.align, self._row_multiple)

    def _for_generator(
        self, dataset: PackedDataset, dropout: float | None
    ) -> GenerationBatches | None:
        if not self.model.generation:
            if dropout is not None:
                raise SettingsError("caption_dropout is for the shards of `encode --generate`")
            return None
        if self.split or self.trainer != "hf" or not dataset.media:
            raise SettingsError(
                f"{dataset.folder} holds generation data, which is given whole, as named tensors; "
                "remove split, trainer and media=False"
            )
        if dropout is None:
            dropout = CAPTION_DROPOUT if dataset.subset == "train" else 0
        if not 0 <= dropout <= 1:
            raise SettingsError(f"caption_dropout={dropout} must be from 0 to 1")
        return GenerationBatches(self.model.generation, self.device, self.dtype, dropout)

    def _require_collapsible(self) -> None:
        if self.collapse and self.split:
            raise SettingsError(
                "a model that takes collapsed placeholders expands the row before it can split it; "
                "remove split, or collapse"
            )
        positions = any(array.padding is None for array in self.model.document_arrays)
        if self.collapse and (positions or self.model.generation):
            why = "has no placeholders" if self.model.generation else "positions each placeholder"
            raise SettingsError(f"the data for {self.model.name} {why}; remove collapse")

    def _require_kernel(self) -> None:
        if not self.split:
            return
        if self.trainer == "padded":
            raise SettingsError('trainer="padded" takes no split; use trainer="hf"')
        if self.trainer == "megatron" and (self.split.name, self.split.ulysses) != ("zigzag", 1):
            raise SettingsError(
                'Megatron takes split="zigzag" over the whole context-parallel group, '
                "whatever its cp_comm_type; give that, without ulysses_size"
            )

    def _can_pack(self, dataset: PackedDataset, model: nn.Module | None, tp_size: int) -> bool:
        """Refuses a way of batching that cannot serve the model."""
        if model is not None:
            self._batching = batching_with(self.model, model)
        batching, name = self._batching, self.model.name
        obstacle, advice = batching.obstacle, "no setting would allow packing"
        longest = batching.longest_row if self.trainer == "hf" else None
        if not obstacle and longest and (self.split or dataset.manifest.seq_len > longest):
            obstacle, advice = (
                "positions",
                f"unsplit rows of at most {longest} tokens can be packed",
            )
        if not batching.causal and (self.split or self.trainer == "megatron"):
            raise SettingsError(
                f"some tokens of {name} attend to later ones, which neither a split nor Megatron's "
                'kernels allow; remove split, and use trainer="hf"'
            )
        if self.trainer == "padded" or not obstacle:
            return self.trainer != "padded"
        # Megatron has its own layers, which take the documents' offsets or refuse them.
        if self.trainer == "megatron" and obstacle in (*_WORTH_TRYING, "leaks"):
            return True
        if obstacle in _WORTH_TRYING:
            advice = "give the collator model=, and it packs if a trial passes"
            advice += _KERNELS * (obstacle == "recurrent")
            if model is not None:
                apart = stays_apart(model, self.model, self._trial_batch, self.device, self.dtype)
                if apart and not (self.split and obstacle == "recurrent"):
                    return True
                advice = (
                    "no split can serve such layers" if apart else "a trial of this model failed"
                )
                advice += _KERNELS * (obstacle == "recurrent" and not apart)
        why = f"{name} needs padded rows, since {OBSTACLES[obstacle]}"
        if self.split or tp_size > 1 or self.trainer == "megatron":
            raise SettingsError(
                f'{why}; {advice}. Or remove split and tp_size, and use trainer="hf"'
            )
        if dataset.manifest.layout != "rows":
            warnings.warn(
                f"{why}; {advice}. Each document of a pack becomes a row as long as the longest, "
                "so `pack --documents-per-pack N` bounds a batch",
                stacklevel=3,
            )
        return False

    def _trial_batch(self, row: Row) -> dict[str, Any]:
        return TRAINERS["hf"](
            RankRow(row, self.model, False, None, row, self._batching, self.dtype)
        )

    def _require_alignment(self, dataset: PackedDataset, tp_size: int) -> int:
        """Returns what the length of a row must be a multiple of."""
        align, seq_len = dataset.manifest.align, dataset.manifest.seq_len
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
                f"{dataset.folder} has --align {align} and --seq-len {seq_len}, but "
                f"{' with '.join(user)} needs multiples of {document} and {row}; "
                f"pack again with {fix}, which decodes nothing"
            )
        return row

    def count(self, packs: Pack | Sequence[Pack]) -> int:
        """The unsplit row's targets, or its documents if `mean="sample"`, without collating it."""
        return count(document_targets(_listed(packs)), self.per_sample)

    def __call__(self, packs: Pack | Sequence[Pack]) -> dict[str, Any]:
        """A list of B packs becomes one row of B·T tokens."""
        packs = _listed(packs)
        if self._generation:
            return self._generation(packs)
        row = Row.join(packs, self.model, self.device)
        encoders = encoder_batches(packs, self.model, self._transform)
        self._require_divisible(row)
        self._require_one_batch(packs)
        if (self.split or self.dummy_media) and not all(encoder.items for encoder in encoders):
            for kind in {e.kind for e in encoders if e.items}.intersection(self.model.alone):
                raise SettingsError(
                    f"in {self.model.name}, dummy media would change the features of {kind}; "
                    "give dummy_media=False, and no split"
                )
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
        longest = self._batching.longest_row if self.packed and self.trainer == "hf" else None
        if longest and sum(row.padded_lengths) > longest:
            raise SettingsError(
                f"{self.model.name} goes by a token's place in a row of over {longest} tokens; "
                'give the collator fewer packs at a time, or trainer="padded"'
            )
        shown = row.collapsed(spans) if self.collapse else row
        rank_row = RankRow(
            shown, self.model, self.per_sample, self.split, row, self._batching, self.dtype
        )
        if self._batching.encoder_decoder:
            documents = (d for pack in packs for d in pack.record.meta.documents)
            batch = encoder_decoder(
                rank_row, [document.turns[-1].span[0] for document in documents]
            )
        else:
            batch = TRAINERS[self.trainer if self.packed else "padded"](rank_row)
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
        return batch | {"media_routes": routes} if self.split else batch

    def _require_one_batch(self, packs: Sequence[Pack]) -> None:
        """`pack` has made sure of this within each."""
        if self.model.alone and self.trainer == "padded":
            return  # The user has asked for a batch as the model's own processor pads it.
        documents = [
            [item for item in pack.record.meta.media if item.block[0] == number]
            for pack in (packs if packs[1:] and self.model.has_conflicts else ())
            for number in range(len(pack.record.meta.documents))
        ]
        if conflict := self.model.conflict(documents):
            raise SettingsError(
                f"{self.model.name} cannot take {conflict} in one batch; "
                "give the collator one pack at a time"
                + ', or trainer="padded" to accept that'
                * bool(self.model.alone)
            )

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


def _listed(packs: Pack | Sequence[Pack]) -> Sequence[Pack]:
    listed = packs if isinstance(packs, Sequence) else [packs]
    if not listed or not all(isinstance(pack, Pack) for pack in listed):
        raise SettingsError(
            "give the collator a pack of a PackedDataset or a list of them, as from a DataLoader "
            "with batch_size=None or collate_fn=list"
        )
    return listed
