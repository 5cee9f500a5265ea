"""A Lightning data module for packs."""

import os
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from typing import Any, Literal

import torch
from torch.utils.data import DataLoader

from mmprep.errors import SettingsError
from mmprep.stream.collator import Collator
from mmprep.stream.dataset import PackedDataset, step_order
from mmprep.stream.pack import Pack

if not find_spec("lightning"):
    raise ImportError("PackedDataModule needs Lightning: pip install 'mmprep[lightning]'")

from lightning.pytorch import LightningDataModule

_FOR_THE_DATASET = ("read_ahead", "cache", "cache_gb", "balance")
_DTYPES = {"bf16-true": torch.bfloat16, "16-true": torch.float16, "64-true": torch.float64}


class PackedDataModule(LightningDataModule):  # type: ignore[misc]
    """Deals packs out to the ranks, and collates them on each one's device.

    `batch_size` counts packs. `options` are the `Collator`'s, and the reading options of
    `PackedDataset`. Every batch has `num_items_in_batch`. A checkpoint resumes after its last
    step, also within an epoch, and reads nothing twice.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        batch_size: int = 1,
        seed: int = 0,
        num_workers: int = 0,
        **options: Any,
    ) -> None:
        super().__init__()
        if batch_size < 1:
            raise SettingsError(f"batch_size={batch_size} must be at least 1")
        if refused := sorted(options.keys() & {"device", "split", "sp_size", "sp_rank"}):
            raise SettingsError(
                f"PackedDataModule gives each of Lightning's ranks whole packs; remove {refused[0]}"
            )
        self.folder, self.batch_size, self.seed = folder, batch_size, seed
        self.num_workers = num_workers
        self._reading = {name: options.pop(name) for name in _FOR_THE_DATASET if name in options}
        self._collating = options
        self._collators: dict[bool, Collator] = {}

    def _dataset(self, subset: Literal["train", "validation"] = "train") -> PackedDataset:
        # With tensor parallelism, a data-parallel rank is not the process's own.
        ranks = self.trainer.distributed_sampler_kwargs or {}
        return PackedDataset(
            self.folder,
            seed=self.seed,
            rank=ranks.get("rank", 0),
            world_size=ranks.get("num_replicas", 1),
            subset=subset,
            once=subset == "validation",
            **self._reading,
        )

    def _loader(self, dataset: PackedDataset, training: bool) -> "_EpochLoader":
        options = {
            "dtype": _DTYPES.get(self.trainer.precision, torch.float32),
            "dummy_media": dataset.world_size > 1,
            **self._collating,
        }
        if not training:
            options["media_transform"] = None
            options.pop("caption_dropout", None)
        device = self.trainer.strategy.root_device
        self._collators[training] = Collator(dataset, device=device, plain_loss=True, **options)
        return _EpochLoader(self, dataset, training)

    def train_dataloader(self) -> Any:
        return self._loader(self._dataset(), training=True)

    def val_dataloader(self) -> Any:
        """Each held-out sample once, over all ranks. Without any, there is no validation."""
        if not PackedDataset(self.folder).manifest.validation:
            return []
        return self._loader(self._dataset("validation"), training=False)

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        collate = self._collators[batch.training]
        collated = collate(batch.packs)
        if collate.model.generation:
            return collated
        return collated | {"num_items_in_batch": collate.count(batch.packs)}


class _PackList:
    """No dataclass, or Lightning's precision plugins would take it apart."""

    def __init__(self, packs: list[Pack], training: bool) -> None:
        self.packs, self.training = packs, training


class _EpochLoader:
    """No DataLoader itself, or Lightning would deal its packs out once more."""

    def __init__(self, module: PackedDataModule, dataset: PackedDataset, training: bool) -> None:
        self._module, self._dataset, self._training = module, dataset, training

    def __len__(self) -> int:
        return -(-len(self._dataset) // self._module.batch_size)

    def __iter__(self) -> Iterator[_PackList]:
        """A generator, since Lightning calls this before it has restored its epoch and step."""
        module, done = self._module, 0
        if self._training:
            self._dataset.set_epoch(module.trainer.current_epoch)
            done = module.trainer.fit_loop.epoch_loop.batch_progress.current.ready
        loader = DataLoader(
            self._dataset,
            module.batch_size,
            sampler=range(done * module.batch_size, len(self._dataset)),
            collate_fn=list,
            num_workers=module.num_workers,
            pin_memory=module.trainer.strategy.root_device.type == "cuda",
            generator=torch.Generator(),  # Or each pass would take a seed from dropout's.
        )
        for packs in loader:
            yield _PackList(packs, self._training)

    def state_dict(self) -> dict[str, Any]:
        return step_order(self._dataset, self._module.batch_size * self._dataset.world_size)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for name, value in self.state_dict().items():
            if saved.get(name, value) != value:  # Older checkpoints do not say their balance.
                raise SettingsError(
                    f"this checkpoint was trained with {name} {saved[name]}, not {value}, so packs "
                    "would be skipped and repeated; go back to that, or load only its weights"
                )
