"""Packs for `swift sft`, through the datasets and templates that ms-swift lets a plugin add."""

import os
from functools import cache
from typing import Any, Literal

from datasets import Dataset
from swift.dataset import DatasetLoader, DatasetMeta, register_dataset
from swift.template import Template, TemplateMeta, register_template

from mmprep.errors import SettingsError
from mmprep.models.isolation import batching_of
from mmprep.stream.collator import Collator
from mmprep.stream.dataset import PackedDataset

TEMPLATE = "mmprep"
_SubsetName = Literal["train", "validation"]

_REGISTERED: dict[str, tuple[str, _SubsetName]] = {}
"""By the name of a dataset."""


def register(name: str, folder: str | os.PathLike[str]) -> None:
    """Call it in a plugin. Then give `--template mmprep --dataset NAME`.

    Shards that hold samples out also give `--val_dataset NAME-validation`.
    """
    dataset = PackedDataset(folder)
    if dataset.manifest.model.generation or batching_of(dataset.manifest.model).encoder_decoder:
        raise SettingsError(
            f"{dataset.folder} is for no decoder-only language model, as `swift sft` trains; use "
            "Collator in a loop of your own"
        )
    Collator(dataset, plain_loss=True)  # What it refuses is said now, and not in a worker.
    subsets: dict[str, _SubsetName] = {name: "train"}
    if dataset.manifest.validation:
        subsets[f"{name}-validation"] = "validation"
    for key, subset in subsets.items():
        _REGISTERED[key] = dataset.folder, subset
        meta = DatasetMeta(key, key, dataset_name=key, loader=_PackNumbers)
        register_dataset(meta, exist_ok=True)
    # The shards are rendered already, so this template has no markup.
    meta = TemplateMeta(TEMPLATE, [], ["{{QUERY}}"], None, template_cls=PackedTemplate)
    register_template(meta, exist_ok=True)


@cache
def _opened(name: str) -> tuple[PackedDataset, Collator]:
    folder, subset = _REGISTERED[name]
    dataset = PackedDataset(folder, subset=subset, read_ahead=0)
    several = int(os.environ.get("WORLD_SIZE", 1)) > 1
    return dataset, Collator(dataset, dummy_media=several, plain_loss=True)


class _PackNumbers(DatasetLoader):  # type: ignore[misc]
    """A row for each pack, which ms-swift shuffles, deals out and skips as it does any other."""

    def load(self, dataset_syntax: Any, dataset_meta: Any, **_: Any) -> Any:
        dataset, _collator = _opened(name := dataset_meta.dataset_name)
        return Dataset.from_dict({"shards": [name] * len(dataset), "pack": range(len(dataset))})


class PackedTemplate(Template):  # type: ignore[misc]
    """Gives the stock model its own arguments, in place of a family's template."""

    def init_processor(self, processor: Any) -> None:
        super().init_processor(processor)
        self._checked = False

    def set_mode(self, mode: str) -> None:
        if mode != "train" or self.task_type != "causal_lm":
            raise SettingsError(
                f"--template {TEMPLATE} serves `swift sft` of a language model; for anything "
                "else, name the model's own --template"
            )
        if self.sequence_parallel_size > 1:
            raise SettingsError(
                "ms-swift splits rows in its own families' templates; remove "
                "--sequence_parallel_size"
            )
        super().set_mode(mode)

    def encode(self, inputs: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """It reads nothing: after an error here, ms-swift would take another row in its place."""
        if "pack" not in inputs:
            return {"lengths": [1]}
        length = _opened(inputs["shards"])[0].manifest.seq_len
        return {"shards": inputs["shards"], "pack": inputs["pack"], "lengths": [length]}

    def data_collator(self, batch: list[dict[str, Any]], **_: Any) -> dict[str, Any]:
        names = {row.get("shards") if isinstance(row, dict) else None for row in batch}
        if len(names) > 1 or not (name := names.pop()):
            raise SettingsError(
                f"--template {TEMPLATE} takes one registered --dataset, without --packing; mix "
                "datasets with `mmprep pack`"
            )
        dataset, collate = _opened(name)
        inputs = collate([dataset[row["pack"]] for row in batch])
        if "loss_weights" in inputs:
            inputs["labels"] = inputs.pop("shift_labels").roll(1, 1)
            inputs["loss_scale"] = inputs.pop("loss_weights").roll(1, 1)
            del inputs["num_items_in_batch"]
        return inputs | {"shards": name}

    def compute_sft_loss(self, model: Any, inputs: dict[str, Any], **kwargs: Any) -> Any:
        dataset, _ = _opened(inputs.pop("shards"))
        if not self._checked:
            dataset.check(model, self.tokenizer)
            self._checked = True
        return super().compute_sft_loss(model, inputs, **kwargs)
