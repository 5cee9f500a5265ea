"""The transformers `Trainer`, for packs."""

import json
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.data import Dataset, SequentialSampler
from transformers import PreTrainedModel, Trainer

from mmprep.errors import SettingsError
from mmprep.format.meta import IGNORE
from mmprep.models.isolation import batching_of, batching_with
from mmprep.stream.check import tokenizer_in
from mmprep.stream.collator import Collator
from mmprep.stream.dataset import PackedDataset, step_order
from mmprep.stream.pack import Pack
from mmprep.stream.transform import MediaTransform

# Here, since `TrainingArguments` fails without it before a PackedTrainer is made.
if not find_spec("accelerate"):
    raise ImportError("PackedTrainer needs accelerate: pip install 'mmprep[trainer]'")

_ORDER = "packs.json"
"""In a checkpoint: all that decides which packs its steps have used."""


class TrainsOnPacks(Trainer):  # type: ignore[misc]
    """What a `Trainer`, or a subclass of it, needs to read, collate and resume on packs."""

    _per_document = False

    def _take_packs(
        self,
        dummy_media: bool | None = None,
        media_transform: MediaTransform | None = None,
        check_model: bool = True,
        try_packing: bool = False,
    ) -> None:
        """Call it once the trainer has its model and its datasets."""
        if self.args.n_gpu > 1:
            raise SettingsError(
                "DataParallel cannot cut a packed row; use torchrun, or set CUDA_VISIBLE_DEVICES"
            )
        if self.get_cp_size() > 1 or self.get_sp_size() > 1:
            raise SettingsError(
                "Trainer's own sequence parallelism loses document boundaries and media; "
                "use Collator(split=...) in a loop of your own"
            )
        if getattr(getattr(self.model, "active_peft_config", None), "is_prompt_learning", False):
            raise SettingsError(
                "prompt and prefix tuning put their tokens before a whole row, and drop the "
                "positions that keep its documents apart; use LoRA"
            )
        self._dummy_media = self.args.world_size > 1 if dummy_media is None else dummy_media
        self._media_transform, self._check_model = media_transform, check_model
        self._try_packing = try_packing
        self._collators: dict[str, Collator] = {}
        self._evaluated: Tensor | None = None
        held = self.eval_dataset
        for dataset in (self.train_dataset, *(held.values() if isinstance(held, dict) else [held])):
            if dataset is not None:
                self._require_fit(dataset)

    def _get_train_sampler(self, train_dataset: Any = None) -> SequentialSampler:
        """The dataset shuffles itself, in an order that reads few shards at a time."""
        return SequentialSampler(self.train_dataset if train_dataset is None else train_dataset)

    def _get_eval_sampler(self, eval_dataset: Any) -> SequentialSampler:
        return SequentialSampler(eval_dataset)

    def _require_fit(self, dataset: Any) -> None:
        if not isinstance(dataset, PackedDataset) or dataset.world_size != 1:
            raise SettingsError(
                "Trainer deals out packs itself; give it a PackedDataset without rank or world_size"
            )
        if dataset.manifest.model.generation:
            raise SettingsError(
                f"{dataset.folder} holds generation data, which has no labels; "
                "use Collator in a loop of your own"
            )
        if not dataset.media:
            raise SettingsError("the model would train on bare placeholders; remove media=False")
        if self._check_model:
            dataset.check(self.model, tokenizer_in(self.processing_class), packed=False)

    def _get_dataloader(self, dataset: Any, description: str, batch_size: int, **more: Any) -> Any:
        self._require_fit(dataset)
        training = bool(more.get("is_training"))
        # Evaluation interrupts training, so each batch says which collator is its own. That is a
        # string, since `pin_memory` makes a list of a tuple in torch 2.6 to 2.9.
        key = f"{'training' if training else 'evaluation'} {dataset.folder}"
        info = dataset.manifest.model
        unfit = batching_with(info, self.model) != batching_of(info) and not self._try_packing
        self._collators[key] = Collator(
            dataset,
            trainer="padded" if unfit else "hf",
            model=self.model if self._try_packing or "audio" in info.features else None,
            device=self.args.device,
            dtype=self.model.dtype,
            dummy_media=self._dummy_media,
            media_transform=self._media_transform if training else None,
            per_document=self._per_document,
            plain_loss=True,
        )
        self.data_collator = partial(_hold, key)
        drops = self.args.dataloader_drop_last and training
        step = 1 if drops else batch_size * self.args.world_size
        return super()._get_dataloader(_WholeSteps(dataset, step), description, batch_size, **more)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """With persistent workers, Trainer would reuse the first one's loader for any other."""
        if eval_dataset is None or isinstance(eval_dataset, str):
            return super().get_eval_dataloader(eval_dataset)
        if eval_dataset is self.eval_dataset:
            return super().get_eval_dataloader()
        return self._get_dataloader(
            eval_dataset, "Evaluation", self.args.eval_batch_size, sampler_fn=self._get_eval_sampler
        )

    def _prepare_inputs(self, inputs: dict[str, Any]) -> Any:
        if "packs" not in inputs:
            return inputs
        return self._collators[inputs["collator"]](inputs["packs"])

    def _add_to_evaluation(self, total: Tensor, count: Tensor | int) -> None:
        """A step's summed loss, and the targets or pairs that it is over."""
        if self._evaluated is not None:
            self._evaluated[0] += total.to(self._evaluated)
            self._evaluated[1] += count

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """Under the weights' own names.

        For Qwen-VL and others, transformers saves older ones, which Trainer then skips on
        resuming: it would go on from the untrained weights, with only a warning.
        """
        if not isinstance(self.model, PreTrainedModel):
            super()._save_checkpoint(*args, **kwargs)
            return
        self.model.save_pretrained = partial(self.model.save_pretrained, save_original_format=False)
        try:
            super()._save_checkpoint(*args, **kwargs)
        finally:
            del self.model.save_pretrained

    def _order(self) -> dict[str, Any]:
        args = self.args
        packs = self._train_batch_size * args.gradient_accumulation_steps * args.world_size
        return step_order(self.train_dataset, packs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self.args.should_save:
            Path(output_dir, _ORDER).write_text(json.dumps(self._order()))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Trainer skips as many steps as were done, whatever packs those stand for now."""
        if checkpoint and not self.args.ignore_data_skip and Path(checkpoint, _ORDER).exists():
            saved = {"balance": 1} | json.loads(Path(checkpoint, _ORDER).read_text())
            for name, value in self._order().items():
                if saved.get(name, value) != value:
                    raise SettingsError(
                        f"{checkpoint} was trained with {name} {saved[name]}, not {value}, so "
                        "packs would be skipped and repeated; go back to that, or begin the "
                        "epoch anew with ignore_data_skip=True"
                    )
        super()._load_optimizer_and_scheduler(checkpoint)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Trainer reports the mean of its steps' means, which favours steps with few targets."""
        precise = torch.float32 if self.args.device.type == "mps" else torch.float64
        self._evaluated = sums = torch.zeros(2, dtype=precise, device=self.args.device)
        try:
            output = super().evaluation_loop(*args, **kwargs)
        finally:
            self._evaluated = None
        total, targets = self.accelerator.reduce(sums, "sum").tolist()
        if targets:
            output.metrics[f"{kwargs.get('metric_key_prefix', 'eval')}_loss"] = total / targets
        return output


class PackedTrainer(TrainsOnPacks):
    """Takes `Trainer`'s arguments, with datasets that are `PackedDataset`s of `world_size=1`.

    The loss is the mean over all targets of a step, and in evaluation over those of the dataset.
    `dummy_media` is the collator's; it is on by default when there are several processes. So is
    `media_transform`, which evaluation goes without. `check_model` runs each dataset's `check`.
    With `try_packing`, a model that would get padded rows is tried, as by `Collator(model=...)`.
    """

    def __init__(
        self,
        *args: Any,
        dummy_media: bool | None = None,
        media_transform: MediaTransform | None = None,
        check_model: bool = True,
        try_packing: bool = False,
        **kwargs: Any,
    ) -> None:
        # Our own, since several vision models tell Trainer that they take no target count, which
        # mis-weights accumulated steps.
        kwargs["compute_loss_func"] = kwargs.get("compute_loss_func") or self._token_mean
        super().__init__(*args, **kwargs)
        if kwargs.get("data_collator"):
            raise SettingsError("PackedTrainer collates packs itself; remove data_collator")
        self._shift = -1
        self._weights: Tensor | None = None
        self._take_packs(dummy_media, media_transform, check_model, try_packing)

    def _prepare_inputs(self, inputs: dict[str, Any]) -> Any:
        if "packs" not in inputs:
            return inputs
        batch = super()._prepare_inputs(inputs)
        self._shift = 0 if "decoder_input_ids" in batch else -1
        self._weights = batch.pop("loss_weights", None)
        if self._weights is not None:
            if self.compute_loss_func != self._token_mean:
                raise SettingsError(
                    "compute_loss_func would not get the shards' loss weights; remove it, or use "
                    "Collator in a loop of your own"
                )
            batch["labels"] = batch.pop("shift_labels").roll(-self._shift, 1)
            del batch["num_items_in_batch"]
        return batch

    def _token_mean(self, outputs: Any, labels: Tensor, num_items_in_batch: Tensor) -> Tensor:
        # GIT puts the logits of its image first.
        logits = outputs["logits"][:, -labels.shape[1] :].flatten(0, 1).float()
        labels = labels.roll(self._shift, 1).flatten().to(logits.device)
        smoothing = self.args.label_smoothing_factor
        losses = cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)
        if self._weights is not None:
            losses = losses * self._weights.flatten().to(losses.device)
        total = losses.sum()
        self._add_to_evaluation(total, (labels != IGNORE).sum().to(self.args.device))
        return total / num_items_in_batch.to(total.device).clamp(min=1)


class _WholeSteps(Dataset[Pack]):
    """Fills the last step with packs that have no targets. Accelerate would train on repeats."""

    def __init__(self, dataset: PackedDataset, step: int) -> None:
        self._dataset, self._step = dataset, step

    def set_epoch(self, epoch: int) -> None:
        self._dataset.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self._dataset) + -len(self._dataset) % self._step

    def __getitem__(self, index: int) -> Pack:
        pack = self._dataset[index % len(self._dataset)]
        return pack if index < len(self._dataset) else pack.skipping()


def _hold(collator: str, packs: Sequence[Pack]) -> dict[str, Any]:
    """Trainer counts targets and tokens, and looks for labels, before `_prepare_inputs`."""
    names = "input_ids", "labels"
    shown = {name: torch.stack([pack.tokens(name) for pack in packs]).long() for name in names}
    return {**shown, "packs": list(packs), "collator": collator}
