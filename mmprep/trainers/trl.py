"""TRL's SFT and DPO trainers, for packs. The losses and the metrics stay TRL's own."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import fields, replace
from functools import wraps
from importlib.util import find_spec
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from mmprep.errors import SettingsError
from mmprep.format.meta import IGNORE
from mmprep.models.isolation import batching_of
from mmprep.stream.documents import BatchDocuments
from mmprep.stream.row import document_targets
from mmprep.trainers.hf import TrainsOnPacks

if not find_spec("trl"):
    raise ImportError("these trainers need TRL: pip install 'mmprep[trl]'")

from datasets import Dataset
from trl import DPOConfig, DPOTrainer, SFTTrainer

_OPTIONS = ("dummy_media", "media_transform", "check_model", "try_packing")
"""Those of `PackedTrainer`."""
_DECIDED = {
    "packing": "`pack` has packed them",
    "eval_packing": "`pack` has packed them",
    "padding_free": "`pack` has packed them",
    "max_length": "`pack --seq-len` and `--overlong` have decided their lengths",
    "truncation_mode": "`pack --overlong` has decided their cuts",
    "assistant_only_loss": "`encode --targets` has decided their targets, by default the answers",
    "completion_only_loss": "`encode --targets` has decided their targets, by default the answers",
    "chat_template_path": "`encode --template` has rendered them",
    "eos_token": "`encode --template` has rendered them",
    "shuffle_dataset": "the dataset's `seed` shuffles them",
    "precompute_ref_log_probs": "only `mmprep precompute --reference-logprobs` can store those",
}
"""TRL's settings that would have no effect on shards, and why."""


class _TrlOnPacks(TrainsOnPacks):
    _is_stored = False
    """Whether the reference's log-probabilities come from the shards."""

    def __init__(
        self, *args: Any, train_dataset: Any, eval_dataset: Any = None, **kwargs: Any
    ) -> None:
        for name in ("data_collator", "formatting_func"):
            if kwargs.get(name):
                raise SettingsError(f"packs are rendered and collated by mmprep; remove {name}")
        for config in (*args, kwargs.get("args")):
            _refuse_decided(config, self._is_stored)
        options = {name: kwargs.pop(name) for name in _OPTIONS if name in kwargs}
        # TRL takes only a `datasets.Dataset`, and looks at its first row.
        stand_in = Dataset.from_dict({"input_ids": [[0]], "labels": [[0]]})
        held = None if eval_dataset is None else stand_in
        super().__init__(*args, train_dataset=stand_in, eval_dataset=held, **kwargs)
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        self._take_packs(**options)

    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        return dataset

    def _require_fit(self, dataset: Any) -> None:
        super()._require_fit(dataset)
        if batching_of(dataset.manifest.model).encoder_decoder:
            raise SettingsError("TRL trains no encoder-decoder model; use mmprep.PackedTrainer")

    def _prepare_inputs(self, inputs: dict[str, Any]) -> Any:
        if "packs" not in inputs:
            return inputs
        lengths = torch.cat([pack.tokens("seqlens") for pack in inputs["packs"]])
        return super()._prepare_inputs(inputs) | {"lengths": lengths.to(self.args.device)}


def _refuse_decided(config: Any, is_stored: bool) -> None:
    for field in fields(config) if hasattr(config, "output_dir") else ():
        if field.name == "precompute_ref_log_probs" and is_stored:
            continue
        if field.name in _DECIDED and getattr(config, field.name) not in (field.default, None):
            raise SettingsError(
                f"{field.name} has no effect on shards, since {_DECIDED[field.name]}; remove it"
            )


class PackedSFTTrainer(_TrlOnPacks, SFTTrainer):  # type: ignore[misc]
    """Takes `SFTTrainer`'s arguments and `PackedTrainer`'s options, with `PackedDataset`s."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # TRL's loss takes the step's count of targets, whatever the model says of its own loss.
        self.model_accepts_loss_kwargs = True

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | None = None,
    ) -> Any:
        batch = dict(inputs)
        lengths, weights = batch.pop("lengths"), batch.pop("loss_weights", None)
        if weights is not None:
            if self.args.loss_type != "nll" or self.label_smoother or self.compute_loss_func:
                raise SettingsError(
                    "only TRL's plain loss can take the shards' loss weights; remove loss_type, "
                    "label_smoothing_factor and compute_loss_func"
                )
            batch["labels"] = batch.pop("shift_labels").roll(1, 1)
            del batch["num_items_in_batch"]
        labels = batch.pop("labels")

        def forward(attention_mask: Tensor, **options: Any) -> Any:
            outputs = model(**batch | options)
            if weights is None or not options.get("fused_lm_head"):
                return outputs
            return replace(outputs, log_probs=outputs.log_probs * weights[:, :-1])

        # TRL sums the mask to count tokens. The model must not get one, or documents would mix.
        shown = {"labels": labels, "attention_mask": lengths}
        result = super().compute_loss(forward, shown, return_outputs, num_items_in_batch)
        targets = (labels != IGNORE).sum()
        loss = result[0] if return_outputs else result
        self._add_to_evaluation(loss.detach().where(targets > 0, 0) * targets, targets)
        return result


class PackedDPOTrainer(_TrlOnPacks, DPOTrainer):  # type: ignore[misc]
    """Takes `DPOTrainer`'s arguments and `PackedTrainer`'s options, with `PackedDataset`s.

    The models run on packed rows. TRL sees their outputs as a row for each side of each pair.
    Packs differ in their numbers of pairs, so the loss is the mean over all pairs of a step.
    Without a `ref_model`, it uses any log-probabilities that `mmprep precompute` has stored.
    """

    _per_document = True
    loss_is_scaled_for_ga = True

    def __init__(
        self, model: Any, ref_model: Any = None, args: Any = None, *more: Any, **kwargs: Any
    ) -> None:
        self._is_stored = ref_model is None and _has_reference(args, kwargs)
        if self._is_stored:
            # TRL then loads no second model, and looks for the values in each batch.
            args = copy(args) if args else DPOConfig()
            args.precompute_ref_log_probs = True
        super().__init__(model, ref_model, args, *more, **kwargs)
        for wrapped in filter(None, (self.model, self.ref_model)):
            model = self.accelerator.unwrap_model(wrapped, keep_torch_compile=False)
            _add_unpacking(model.get_base_model() if hasattr(model, "get_base_model") else model)

    def _precompute_ref_logps(self, dataset: Any, *_: Any) -> Any:
        return dataset

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        """The pairs of a step, as a mean over the processes, whose gradients are averaged."""
        packs = [pack for inputs in batch_samples for pack in inputs["packs"]]
        pairs = torch.tensor(sum(map(bool, document_targets(packs))) / 2, device=device)
        return self.accelerator.reduce(pairs, "mean")

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | None = None,
    ) -> Any:
        if return_outputs:
            raise SettingsError("packs have no logits in rows of pairs; remove compute_metrics")
        batch = dict(inputs)
        documents, lengths = batch["documents"], batch.pop("lengths")
        del batch["num_items_in_batch"]
        _require_pairs(documents, batch.pop("loss_weights"))
        # Each row has one token for its prompt, and then its targets.
        targets = _in_rows(torch.ones_like(documents.of_target), documents)
        mask = nn.functional.pad(targets, (1, 0))
        shown = {"input_ids": mask, "completion_mask": mask, "attention_mask": lengths}
        if self._is_stored:
            if (stored := documents.reference_logprobs) is None:
                raise SettingsError(
                    "these shards lack the reference's log-probabilities that the training shards "
                    "have; run `mmprep precompute --reference-logprobs` on their samples too"
                )
            shown["ref_chosen_logps"] = stored[documents.chosen]
            shown["ref_rejected_logps"] = stored[documents.rejected]
        with _gathering_any_lengths(self.accelerator):
            mean = super().compute_loss(model, shown | {"packed_batch": batch})
        pairs = len(documents.chosen)
        # The mean over a pack that only fills a step is NaN, and its gradient 0.
        total = mean * pairs if pairs else mean.nan_to_num() * 0
        self._add_to_evaluation(total.detach(), pairs)
        return total / (max(pairs, 1) if num_items_in_batch is None else num_items_in_batch)


def _has_reference(config: Any, arguments: Mapping[str, Any]) -> bool:
    """Whether the shards' stored log-probabilities are those that the loss would compute."""
    held = arguments.get("eval_dataset")
    datasets = [
        arguments.get("train_dataset"),
        *(held.values() if isinstance(held, dict) else [held]),
    ]
    manifests = (getattr(dataset, "manifest", None) for dataset in datasets if dataset is not None)
    models = {manifest and manifest.reference for manifest in manifests}
    changing = (
        getattr(config, "sync_ref_model", False) or getattr(config, "ld_alpha", None) is not None
    )
    return len(models) == 1 and all(models) and not (changing or arguments.get("media_transform"))


def _require_pairs(documents: BatchDocuments, weights: Tensor) -> None:
    paired = {*documents.chosen.tolist(), *documents.rejected.tolist()}
    for number, (sample, targets) in enumerate(zip(documents.ids, documents.targets, strict=True)):
        if targets and number not in paired:
            raise SettingsError(
                f"sample {sample!r} is no preference pair; pack the pairs by themselves, and "
                "train on other samples with PackedSFTTrainer"
            )
    if ((weights != 0) & (weights != 1)).any():
        raise SettingsError(
            "TRL's DPO has no loss weights; prepare the shards without them, or build the loss "
            "on mmprep.document_logprobs"
        )


def _in_rows(values: Tensor, documents: BatchDocuments) -> Tensor:
    """[2 * pairs, most targets]: the values at each document's targets, the chosen ones first."""
    at_targets = values[documents.of_target.to(values.device) < len(documents.ids)]
    rows = pad_sequence(list(at_targets.split(documents.targets)), batch_first=True)
    rows = nn.functional.pad(rows, (0, 1))  # TRL takes `[:, -width:]`, which a width of 0 breaks.
    return rows[torch.cat([documents.chosen, documents.rejected]).to(rows.device)]


def _add_unpacking(model: nn.Module) -> None:
    """TRL calls the reference model itself, and hands both models any key that it does not know."""
    forward = model.forward

    @wraps(type(model).forward)  # `generate` checks its arguments against the signature.
    def unpacking(_: nn.Module, *args: Any, packed_batch: Any = None, **kwargs: Any) -> Any:
        if packed_batch is None:
            return forward(*args, **kwargs)
        batch = dict(packed_batch)
        documents = batch.pop("documents")
        options = {name: kwargs[name] for name in kwargs.keys() & {"output_router_logits"}}
        outputs = forward(**batch, **options, fused_lm_head=True)
        shape = documents.of_target.shape
        per_token = {name: value for name, value in outputs.items() if value.shape == shape}
        return replace(outputs, **{name: _in_rows(v, documents) for name, v in per_token.items()})

    model.forward = MethodType(unpacking, model)


@contextmanager
def _gathering_any_lengths(accelerator: Any) -> Iterator[None]:
    """TRL gathers a value for each pair to log their mean, and ranks differ in their pairs."""
    gather = accelerator.gather

    def uneven(values: Tensor) -> Any:
        if values.ndim != 1:
            return gather(values)
        counts = gather(torch.tensor([len(values)], device=values.device))
        places = torch.arange(int(counts.max()), device=values.device)
        padded = nn.functional.pad(values.detach(), (0, len(places) - len(values)))
        return gather(padded)[(places < counts[:, None]).flatten()]

    accelerator.gather = uneven
    try:
        yield
    finally:
        del accelerator.gather
